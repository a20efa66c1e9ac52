// Parsing and validation of the options of algorithms and metrics.
#pragma once

#include <nlohmann/json.hpp>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash {

/// Describes one option. The type of its default makes it an integer, a real number, a flag or a
/// choice. A string option with no choices is a file path.
struct Option {
  std::string name;
  nlohmann::json default_value;
  std::string help;
  std::vector<std::string> choices = {};  ///< An integer option also accepts these words.
  int64_t least = 0;
  int64_t most = 0;

  /// If set, the value is one of `choices`, or two integers from `least` to `most` joined by this
  /// character, as in "2:4".
  char separator = 0;

  /// If set, the value is free text that the algorithm parses, and this describes its syntax. A
  /// number or a list is converted to text, with slashes between the items.
  std::string form = {};

  bool is_path() const {
    return default_value.is_string() && choices.empty() && separator == 0 && form.empty();
  }

  /// Describes the allowed values, such as "2 to 8".
  std::string allowed() const;

  /// Returns `value` in canonical form (4 for "4"), or nothing if it is not allowed.
  std::optional<nlohmann::json> parse(const nlohmann::json& value) const;
};

/// Splits the canonical value of an option with a separator into its two integers.
std::array<int64_t, 2> split_pair(const nlohmann::json& value);

/// Adds "key=value,key=value" to `options`. Only `include` and `exclude` may repeat.
void parse_option_list(std::string_view list, nlohmann::json& options);

}  // namespace torchsmash
