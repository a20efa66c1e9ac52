#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "torchsmash/base/options.h"
#include "torchsmash/base/target_modules.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// The values that an option accepts, within its type.
struct Allowed {
  int64_t min = 0;
  int64_t max = INT64_MAX;
  /// An enum's names, in its order. For an integer, the one word that stands for `INT64_MAX`.
  std::vector<std::string> words = {};
  char separator = 0;  ///< The character between the two numbers of a pair.
};

/// Collects what a struct's `declare` says about its fields. Parsing, JSON, help and the struct
/// that an algorithm receives all come from that one declaration.
class OptionList {
 public:
  /// If `source` is given, it must have a value for every option, and `add` also fills each field
  /// from it.
  explicit OptionList(const nlohmann::json* source = nullptr) : source_(source) {}

  /// Declares an option whose default is the field's initial value.
  template <typename T>
  void add(const char* name, T& field, const char* help, const Allowed& allowed = {}) {
    add_field(name, encode(field, allowed), encode(field, allowed), help, allowed);
    if (source_ != nullptr) decode(source_->at(name), allowed, field);
  }

  /// Declares an option whose field is optional, so that a given value can be told apart from
  /// `default_value`.
  template <typename T>
  void add(const char* name, std::optional<T>& field, std::type_identity_t<T> default_value,
           const char* help, const Allowed& allowed = {}) {
    add_field(name, encode(default_value, allowed), field ? encode(*field, allowed) : nullptr, help,
              allowed);
    if (source_ != nullptr) decode(source_->at(name), allowed, field.emplace());
  }

  /// Declares an option that its algorithm reads from `OptionValues::json`, and not from a field.
  void add(Option option, nlohmann::json value = nullptr);

  /// Adds all options of a struct, and its `target_modules` if it has that field.
  template <typename Options>
  OptionList& add_all(Options& options) {
    options.declare(*this);
    if constexpr (requires { options.target_modules; }) add_targets(options.target_modules);
    return *this;
  }

  const std::vector<Option>& options() const { return options_; }

  /// Returns the values that differ from those in `defaults`.
  nlohmann::json changes_from(const OptionList& defaults) const;

 private:
  void add_field(const char* name, nlohmann::json default_value, nlohmann::json value,
                 const char* help, const Allowed& allowed);
  void add_targets(TargetModules& targets);

  template <typename T>
  static nlohmann::json encode(const T& field, const Allowed& allowed) {
    if constexpr (std::is_enum_v<T>) {
      return allowed.words.at(static_cast<size_t>(field));
    } else if constexpr (std::is_same_v<T, NmPattern>) {
      return field == T{} ? "none" : encode(std::array<int64_t, 2>{field.kept, field.run}, allowed);
    } else if constexpr (std::is_same_v<T, std::array<int64_t, 2>>) {
      return std::to_string(field[0]) + allowed.separator + std::to_string(field[1]);
    } else if constexpr (std::is_same_v<T, int64_t>) {
      return field == INT64_MAX && !allowed.words.empty() ? nlohmann::json(allowed.words[0])
                                                          : nlohmann::json(field);
    } else {
      return field;
    }
  }

  template <typename T>
  static void decode(const nlohmann::json& value, const Allowed& allowed, T& field) {
    if constexpr (std::is_enum_v<T>) {
      field = static_cast<T>(std::ranges::find(allowed.words, value.get<std::string>()) -
                             allowed.words.begin());
    } else if constexpr (std::is_same_v<T, NmPattern>) {
      const auto [kept, run] = value == "none" ? std::array<int64_t, 2>{} : split_pair(value);
      field = {static_cast<int>(kept), static_cast<int>(run)};
    } else if constexpr (std::is_same_v<T, std::array<int64_t, 2>>) {
      field = split_pair(value);
    } else if constexpr (std::is_same_v<T, int64_t>) {
      field = value.is_string() ? INT64_MAX : value.get<T>();
    } else {
      value.get_to(field);
    }
  }

  const nlohmann::json* source_;
  std::vector<Option> options_;
  nlohmann::json values_ = nlohmann::json::object();
};

/// A struct whose fields are an algorithm's options.
template <typename T>
concept DeclaresOptions = requires(T& options, OptionList& list) { options.declare(list); };

/// Returns the list for `Algorithm::options`.
template <DeclaresOptions Options>
std::vector<Option> options_of() {
  Options defaults;
  return OptionList().add_all(defaults).options();
}

/// Returns the fields that differ from their defaults, as JSON.
template <DeclaresOptions Options>
nlohmann::json given_options(Options options) {
  Options defaults;
  return OptionList().add_all(options).changes_from(OptionList().add_all(defaults));
}

/// A value for every option of an algorithm. It converts to the algorithm's struct, so a function
/// of the algorithm may take that struct instead, in which every optional field is set.
struct OptionValues {
  OptionValues(const nlohmann::json& values) : json(values) {}

  template <DeclaresOptions Options>
  operator Options() const {
    Options options;
    OptionList(&json).add_all(options);
    return options;
  }

  const nlohmann::json& json;
};

}  // namespace torchsmash
