#include "torchsmash/hub/architecture.h"

#include <algorithm>

#include "torchsmash/fail.h"
#include "torchsmash/runtime/serialization.h"

namespace torchsmash::hub {

Settings::Settings(nlohmann::json values, std::string prefix)
    : values_(std::move(values)), prefix_(std::move(prefix)) {
  if (!values_.is_object())
    fail("config.json: {} is not an object", prefix_.empty() ? "it" : prefix_);
}

bool Settings::has(const std::string& key) const {
  return values_.contains(key) && !values_[key].is_null();
}

Settings Settings::section(const std::string& key) const {
  return Settings(has(key) ? values_[key] : nlohmann::json::object(), prefix_ + key + '.');
}

void Settings::refuse(const std::string& key, const std::string& expected) const {
  if (!has(key)) fail("config.json: {}{} is missing", prefix_, key);
  constexpr size_t kLongest = 120;
  fail("config.json: {}{} = {:.{}} is not supported; it must be {}", prefix_, key,
       values_[key].dump(), kLongest, expected);
}

int64_t Settings::size(const std::string& key, std::optional<int64_t> otherwise) const {
  constexpr int64_t kLargest = int64_t{1} << 26U;
  if (!has(key) && otherwise) return *otherwise;
  if (!has(key) || !values_[key].is_number_integer() || values_[key] < 1 ||
      values_[key] > kLargest) {
    refuse(key, fmt::format("an integer from 1 to {}", kLargest));
  }
  return values_[key].get<int64_t>();
}

double Settings::number(const std::string& key, std::optional<double> otherwise) const {
  if (!has(key) && otherwise) return *otherwise;
  if (!has(key) || !values_[key].is_number() || values_[key] <= 0) refuse(key, "a positive number");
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

std::shared_ptr<CausalLm> build_network(const Settings& config) {
  if (!config.has("model_type")) fail("config.json: model_type is missing");
  const std::string type = config.choice("model_type", {"gpt2", "llama", "qwen2"});
  config.require("quantization_config", nullptr);
  constexpr int64_t kMostLayers = 4096;
  if (config.size(type == "gpt2" ? "n_layer" : "num_hidden_layers") > kMostLayers) {
    fail("config.json: more than {} layers are not supported", kMostLayers);
  }
  const SkipInitialization skip;
  return type == "gpt2" ? build_gpt2(config) : build_llama(config);
}

}  // namespace torchsmash::hub
