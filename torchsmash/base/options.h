// The options of algorithms and metrics, as people type them.
#pragma once

#include <nlohmann/json.hpp>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash {

/// An integer, a real number, a flag or a choice, going by the type of its default. Text with
/// no choices is the path of a file.
struct Option {
  std::string name;
  nlohmann::json default_value;
  std::string help;
  std::vector<std::string> choices = {};  ///< For an integer, words that it takes too.
  int64_t least = 0;
  int64_t most = 0;

  /// If set, the option is two integers from `least` to `most` around this, as in "2:4", or a
  /// choice.
  char separator = 0;

  /// If set, the option is text that its algorithm reads, and this describes it. A number or a
  /// list is taken as its text, with slashes between the items.
  std::string form = {};

  bool is_path() const {
    return default_value.is_string() && choices.empty() && separator == 0 && form.empty();
  }

  /// Such as "2 to 8".
  std::string allowed() const;

  /// `value` in its plain form, so 4 for "4"; nothing if it is not allowed.
  std::optional<nlohmann::json> parse(const nlohmann::json& value) const;
};

/// The two integers of an option with a separator, in its plain form.
std::array<int64_t, 2> split_pair(const nlohmann::json& value);

/// Adds "key=value,key=value" to `options`. Only `include` and `exclude` may repeat.
void parse_option_list(std::string_view list, nlohmann::json& options);

}  // namespace torchsmash
