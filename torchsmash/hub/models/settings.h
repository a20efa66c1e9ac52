#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string>
#include <vector>

namespace torchsmash::hub {

/// Reads typed settings from a JSON object, with errors that name the setting. Null counts as
/// absent.
class Settings {
 public:
  explicit Settings(nlohmann::json values, std::string file = "config.json",
                    std::string prefix = "");

  bool has(const std::string& key) const;
  Settings section(const std::string& key) const;

  /// Returns an integer from 1 to `most`.
  int64_t size(const std::string& key, std::optional<int64_t> otherwise = {},
               int64_t most = int64_t{1} << 26U) const;
  /// Returns an integer of at least zero.
  int64_t integer(const std::string& key, std::optional<int64_t> otherwise = {}) const;
  /// Returns a positive number.
  double number(const std::string& key, std::optional<double> otherwise = {}) const;
  bool flag(const std::string& key, bool otherwise) const;
  /// Returns one of `supported`, or the first of them if the key is absent.
  std::string choice(const std::string& key, const std::vector<std::string>& supported) const;
  /// Refuses any value but `supported`.
  void require(const std::string& key, const nlohmann::json& supported) const;
  /// Reads a token id or a list of them.
  std::vector<int64_t> tokens(const std::string& key) const;
  /// Reads a number or a list of them.
  std::vector<double> numbers(const std::string& key, const std::vector<double>& otherwise) const;
  /// Returns any string, or an empty one if the key is absent.
  std::string text(const std::string& key) const;
  /// Returns a list of strings, which is empty if the key is absent.
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<std::string> keys() const;
  /// Whether the key is given as null, where that differs from leaving it out.
  bool is_null(const std::string& key) const { return values_.contains(key) && !has(key); }
  bool is_section(const std::string& key) const { return has(key) && values_[key].is_object(); }
  bool is_list(const std::string& key) const { return has(key) && values_[key].is_array(); }

  [[noreturn]] void refuse(const std::string& key, const std::string& expected) const;

 private:
  nlohmann::json values_;
  std::string file_;
  std::string prefix_;
};

}  // namespace torchsmash::hub
