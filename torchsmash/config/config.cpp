#include "torchsmash/config/config.h"

#include <algorithm>
#include <optional>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/pruna_names.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/model/selection.h"

namespace torchsmash {
namespace {

using nlohmann::json;
using Step = SmashConfig::Step;

constexpr const char* kAlgorithms = "algorithms";
constexpr const char* kStrict = "strict";

/// A key split into an algorithm and an option, which is empty for the algorithm itself.
struct Key {
  const Algorithm* algorithm;
  std::string option;
};

/// One name may start with another, so the longest wins.
std::optional<Key> find_key(const std::string& key) {
  std::optional<Key> found;
  for (const Algorithm* algorithm : algorithm_table()) {
    const std::string& name = algorithm->name;
    if (key == name) return Key{algorithm, ""};
    if ((key.starts_with(name + '.') || key.starts_with(name + '_')) &&
        (!found || name > found->algorithm->name))
      found = Key{algorithm, our_option_name(key.substr(name.size() + 1))};
  }
  return found;
}

Key parse_key(const std::string& key) {
  refuse_pruna_name(key);
  if (const std::optional<Key> found = find_key(key)) return *found;
  std::vector<std::string> valid = {kAlgorithms, kStrict, kTargetsKey};
  for (const Algorithm* algorithm : algorithm_table()) {
    valid.push_back(algorithm->name);
    for (const Option& option : algorithm->options)
      valid.push_back(algorithm->name + '.' + option.name);
  }
  fail_unknown("config key", key, valid);
}

std::optional<size_t> find_step(const std::vector<Step>& steps, const std::string& algorithm) {
  const auto count = std::ranges::count(steps, algorithm, &Step::algorithm);
  if (count == 0) return std::nullopt;
  if (count > 1)
    fail("{} was added {} times, so a key cannot tell which is meant", algorithm, count);
  return std::ranges::find(steps, algorithm, &Step::algorithm) - steps.begin();
}

bool parse_flag(const std::string& key, const json& value) {
  const std::optional<json> flag = Option{key, false}.parse(value);
  if (!flag) fail("{} must be true or false, not {}", key, shown(value));
  return flag->get<bool>();
}

json::iterator find_name(json& step) {
  if (!step.is_object()) return step.end();
  auto entry = step.begin();
  while (entry != step.end() && normalized(entry.key()) != "name") ++entry;
  return entry;
}

std::vector<Step> parse_steps(const json& list) {
  if (!list.is_array()) fail("\"algorithms\" must be a list, not {}", shown(list));
  SmashConfig config;
  for (json item : list) {
    if (item.is_string()) item = {{"name", item}};
    const auto named = find_name(item);
    if (named == item.end() || !named->is_string()) {
      fail("each of \"algorithms\" must be a name, or an object with a \"name\"");
    }
    const auto name = named->get<std::string>();
    item.erase(named);
    config.add(name, item);
  }
  return config.steps();
}

bool is_off(const json& value) {
  return value.is_null() || Option{"", false}.parse(value).value_or(true) == false;
}

/// Returns whether a key has no effect on the config: one of Pruna's settings, a Pruna algorithm
/// that is switched off, or an option of any algorithm that is switched off.
bool is_idle(const std::string& key, const std::map<std::string, json>& entries) {
  const auto off = [&](const std::string& name) {
    return entries.contains(name) && is_off(entries.at(name));
  };
  if (is_pruna_setting(key)) return true;
  if (const std::string theirs(pruna_algorithm_of(key)); !theirs.empty())
    return off(key) || off(theirs);
  if (const std::optional<Key> ours = find_key(key))
    return !ours->option.empty() && off(ours->algorithm->name);
  // Pruna saves a switch for each of its algorithms, those that are new to us too.
  return off(key) && (is_pruna_group(key) || entries.contains("save_fns"));
}

}  // namespace

SmashConfig& SmashConfig::add(std::string_view algorithm, const json& options) {
  const size_t colon = algorithm.find(':');
  const Algorithm& found = find_algorithm(algorithm.substr(0, colon));
  json all = parse_options(found, options);
  if (colon != std::string_view::npos) parse_option_list(algorithm.substr(colon + 1), all);
  steps_.push_back({found.name, parse_options(found, all)});
  return *this;
}

json SmashConfig::get(std::string_view key) const {
  const std::string name = normalized(key);
  if (name == kAlgorithms) return to_json().at(kAlgorithms);
  if (name == kStrict) return strict_;
  if (name == kTargetsKey) return targets_json(target_modules_);
  const auto [algorithm, option] = parse_key(name);
  const std::optional<size_t> step = find_step(steps_, algorithm->name);
  if (!step) fail("{} is not in the config", algorithm->name);
  json options = complete_options(*algorithm, steps_[*step].options);
  if (option.empty()) return options;
  if (options.contains(option)) return options[option];
  std::vector<std::string> valid;
  for (const auto& item : options.items()) valid.push_back(item.key());
  fail_unknown(algorithm->name + " option", option, valid);
}

SmashConfig& SmashConfig::set(std::string_view key, const json& value) {
  const std::string name = normalized(key);
  if (name == kStrict) return set_strict(parse_flag(name, value));
  if (name == kTargetsKey) return set_target_modules(parse_targets(value));
  if (name == kAlgorithms) {
    steps_ = parse_steps(value);
    return *this;
  }
  if (value.is_string() && is_pruna_group(name) && !Option{name, false}.parse(value)) {
    const std::string& ours = find_algorithm(value.get<std::string>()).name;
    fail("{:?} is one of Pruna's groups; write \"{}\": true", name, ours);
  }
  const auto [algorithm, option] = parse_key(name);
  const bool is_switch = option.empty() && !value.is_object();
  if (is_switch && (value.is_null() || !parse_flag(name, value))) {
    std::erase_if(steps_, [&name](const Step& step) { return step.algorithm == name; });
    return *this;
  }
  const std::optional<size_t> step = find_step(steps_, algorithm->name);
  json options = step ? steps_[*step].options : json::object();
  if (!option.empty()) {
    options[option] = value;
  } else if (!is_switch) {
    options = value;
  }
  if (!step) return add(algorithm->name, options);
  steps_[*step].options = parse_options(*algorithm, options);
  return *this;
}

bool SmashConfig::contains(std::string_view key) const {
  if (std::ranges::count(steps_, normalized(key), &Step::algorithm) > 0) return true;
  try {
    get(key);
    return true;
  } catch (const Error&) {
    return false;
  }
}

SmashConfig& SmashConfig::set_target_modules(TargetModules targets) {
  target_modules_ = std::move(targets);
  return *this;
}

SmashConfig& SmashConfig::set_strict(bool strict) {
  strict_ = strict;
  return *this;
}

SmashConfig& SmashConfig::add_data(DataModule data) {
  if (data.empty()) fail("the data has no batches");
  data_ = std::move(data);
  return *this;
}

SmashConfig& SmashConfig::add_data(const std::filesystem::path& text_file,
                                   const TextOptions& options) {
  if (tokenizer_ == nullptr) fail("text needs a tokenizer; call add_tokenizer before add_data");
  return add_data(DataModule::from_text_file(text_file, *tokenizer_, options));
}

SmashConfig& SmashConfig::add_tokenizer(std::shared_ptr<const Tokenizer> tokenizer) {
  if (tokenizer == nullptr) fail("the tokenizer is null");
  tokenizer_ = std::move(tokenizer);
  return *this;
}

SmashConfig& SmashConfig::add_processor(std::shared_ptr<const Processor> processor) {
  if (processor == nullptr) fail("the processor is null");
  processor_ = std::move(processor);
  return *this;
}

SmashConfig& SmashConfig::set_plan(Plan plan) {
  Plan::from_json(plan.to_json());  // It checks the choices.
  if (!contains(MixedPrecision::kName)) add(MixedPrecision::kName);
  plan_ = std::move(plan);
  return *this;
}

SmashConfig& SmashConfig::set_distance(Distance distance) {
  distance_ = std::move(distance);
  return *this;
}

json SmashConfig::to_json() const {
  json algorithms = json::array();
  for (const Step& step : steps_) {
    algorithms.push_back(step.options);
    algorithms.back()["name"] = step.algorithm;
  }
  return {
      {kAlgorithms, algorithms}, {kStrict, strict_}, {kTargetsKey, targets_json(target_modules_)}};
}

SmashConfig SmashConfig::from_json(const nlohmann::json& json) {
  if (!json.is_object()) fail("a config must be a JSON object, not {}", json.type_name());
  // Sorted, the list of algorithms comes first, and each algorithm before its options.
  std::map<std::string, nlohmann::json> entries;
  for (const auto& [key, value] : json.items()) {
    if (!entries.emplace(normalized(key), value).second) fail("the key {:?} is given twice", key);
  }
  SmashConfig config;
  if (const auto list = entries.extract(kAlgorithms)) config.set(kAlgorithms, list.mapped());
  for (const auto& [key, value] : entries) {
    if (!is_idle(key, entries)) config.set(key, value);
  }
  return config;
}

SmashConfig SmashConfig::from_file(const std::filesystem::path& path) {
  SmashConfig config;
  read_json_file(path, [&](const json& content) { config = from_json(content); });
  return config;
}

}  // namespace torchsmash
