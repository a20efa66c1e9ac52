#include "torchsmash/hub/models/settings.h"

#include <algorithm>
#include <limits>

#include "torchsmash/base/fail.h"

namespace torchsmash::hub {

Settings::Settings(nlohmann::json values, std::string file, std::string prefix)
    : values_(std::move(values)), file_(std::move(file)), prefix_(std::move(prefix)) {
  if (!values_.is_object())
    fail("{}: {} is not an object", file_, prefix_.empty() ? "it" : prefix_);
}

bool Settings::has(const std::string& key) const {
  return values_.contains(key) && !values_[key].is_null();
}

Settings Settings::section(const std::string& key) const {
  return Settings(has(key) ? values_[key] : nlohmann::json::object(), file_, prefix_ + key + '.');
}

void Settings::refuse(const std::string& key, const std::string& expected) const {
  if (!has(key)) fail("{}: {}{} is missing", file_, prefix_, key);
  constexpr size_t kLongest = 120;
  fail("{}: {}{} = {:.{}} is not supported; it must be {}", file_, prefix_, key,
       values_[key].dump(), kLongest, expected);
}

int64_t Settings::size(const std::string& key, std::optional<int64_t> otherwise,
                       int64_t most) const {
  if (!has(key) && otherwise && *otherwise <= most) return *otherwise;
  if (!has(key) || !values_[key].is_number_integer() || values_[key] < 1 || values_[key] > most)
    refuse(key, fmt::format("an integer from 1 to {}", most));
  return values_[key].get<int64_t>();
}

int64_t Settings::integer(const std::string& key, std::optional<int64_t> otherwise) const {
  if (!has(key) && otherwise) return *otherwise;
  if (!has(key) || !values_[key].is_number_integer() || values_[key].get<int64_t>() < 0)
    refuse(key, "an integer of at least 0");
  return values_[key].get<int64_t>();
}

double Settings::number(const std::string& key, std::optional<double> otherwise) const {
  if (!has(key) && otherwise) return *otherwise;
  if (!has(key) || !values_[key].is_number() || values_[key] <= 0) refuse(key, "a positive number");
  if (values_[key] > std::numeric_limits<float>::max()) refuse(key, "within the range of float32");
  return values_[key].get<double>();
}

bool Settings::flag(const std::string& key, bool otherwise) const {
  if (!has(key)) return otherwise;
  if (!values_[key].is_boolean()) refuse(key, "true or false");
  return values_[key].get<bool>();
}

std::string Settings::choice(const std::string& key,
                             const std::vector<std::string>& supported) const {
  if (!has(key)) return supported.front();
  if (!values_[key].is_string() ||
      std::ranges::count(supported, values_[key].get<std::string>()) == 0) {
    refuse(key, fmt::format("one of {}", fmt::join(supported, ", ")));
  }
  return values_[key].get<std::string>();
}

void Settings::require(const std::string& key, const nlohmann::json& supported) const {
  if (has(key) && values_[key] != supported)
    refuse(key, supported.is_null() ? "absent" : supported.dump());
}

std::vector<int64_t> Settings::tokens(const std::string& key) const {
  if (!has(key)) return {};
  const nlohmann::json list =
      values_[key].is_array() ? values_[key] : nlohmann::json::array({values_[key]});
  if (!std::ranges::all_of(list, &nlohmann::json::is_number_integer)) refuse(key, "token ids");
  return list.get<std::vector<int64_t>>();
}

std::vector<double> Settings::numbers(const std::string& key,
                                      const std::vector<double>& otherwise) const {
  if (!has(key)) return otherwise;
  std::vector<double> all;
  for (const nlohmann::json& item : values_[key]) {
    if (!item.is_number() || values_[key].is_object()) refuse(key, "a number or a list of them");
    all.push_back(item.get<double>());
  }
  if (all.empty()) refuse(key, "a number or a list of them");
  return all;
}

std::string Settings::text(const std::string& key) const {
  if (!has(key)) return {};
  if (!values_[key].is_string()) refuse(key, "text");
  return values_[key].get<std::string>();
}

std::vector<std::string> Settings::texts(const std::string& key) const {
  if (!has(key)) return {};
  if (!is_list(key) || !std::ranges::all_of(values_[key], &nlohmann::json::is_string))
    refuse(key, "a list of texts");
  return values_[key];
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> all;
  for (const auto& item : values_.items()) all.push_back(item.key());
  return all;
}

}  // namespace torchsmash::hub
