#include "torchsmash/evaluation/metric_table.h"

#include <map>
#include <mutex>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

using nlohmann::json;

struct Registry {
  std::mutex mutex;
  std::map<std::string, MetricFactory> factories;
};

Registry& registry() {
  static Registry users;
  return users;
}

std::string name_in(std::string_view request) {
  return normalized(request.substr(0, request.find(':')));
}

std::string_view options_in(std::string_view request) {
  const size_t colon = request.find(':');
  return colon == std::string_view::npos ? "" : request.substr(colon + 1);
}

/// The caller must hold the registry's lock.
std::vector<std::string> all_names() {
  std::vector<std::string> names;
  for (const MetricEntry& entry : metric_table()) names.push_back(entry.info.name);
  for (const NamedRequest& request : named_requests()) names.push_back(request.name);
  for (const auto& [name, make] : registry().factories) names.push_back(name);
  return names;
}

std::shared_ptr<Metric> make_built_in(const MetricEntry& entry, const json& given) {
  json options = json::object();
  std::vector<std::string> valid = {"name", "call_type"};
  for (const Option& option : entry.options) {
    valid.push_back(option.name);
    options[option.name] = option.default_value;
    if (!given.contains(option.name)) continue;
    const std::optional<json> value = option.parse(given[option.name]);
    if (!value) {
      fail("{}'s {} must be {}, not {:?}", entry.info.name, option.name, option.allowed(),
           given[option.name].get<std::string>());
    }
    options[option.name] = *value;
  }
  for (const auto& item : given.items()) {
    if (!options.contains(item.key())) fail_unknown(entry.info.name + " option", item.key(), valid);
  }
  return entry.make(entry.info, options);
}

std::shared_ptr<Metric> make_registered(const std::string& name, json options) {
  MetricFactory make;
  {
    const std::scoped_lock lock(registry().mutex);
    if (!registry().factories.contains(name)) fail_unknown("metric", name, all_names());
    make = registry().factories.at(name);
  }
  for (json& value : options) {
    if (!value.is_string()) continue;
    const json plain = parse_scalar(value.get<std::string>());
    if (!plain.is_null()) value = plain;
  }
  std::shared_ptr<Metric> metric = make(options);
  if (metric == nullptr) fail("the factory of {} returns null", name);
  metric->set_name(name);
  return metric;
}

/// Returns null if the metric is not built in.
const MetricEntry* find_entry(const std::string& name) {
  const auto entry =
      std::ranges::find(metric_table(), name, [](const MetricEntry& e) { return e.info.name; });
  return entry == metric_table().end() ? nullptr : &*entry;
}

std::string take(json& options, const char* key) {
  std::string value = options.value(key, "");
  options.erase(key);
  return value;
}

}  // namespace

const MetricEntries& metric_table() {
  static const MetricEntries table = [] {
    MetricEntries all;
    for (const auto family :
         {class_metrics, divergence_metrics, signal_metrics, image_metrics, speech_metrics,
          network_metrics, speed_metrics, memory_metrics, size_metrics, energy_metrics})
      std::ranges::move(family(), std::back_inserter(all));
    return all;
  }();
  return table;
}

const std::vector<NamedRequest>& named_requests() {
  static const std::vector<NamedRequest> requests = {
      {"classification_quality", {"accuracy", "precision", "recall", "f1"}},
      {"text_generation_quality", {"perplexity"}},
      {"image_generation_quality",
       {"clip_score", "clip_score:call_type=pairwise,name=pairwise_clip_score", "cmmd"}},
      {"efficiency",
       {"latency", "throughput", "disk_memory", "inference_memory", "total_params", "total_macs",
        "sparsity"}}};
  return requests;
}

std::vector<std::string> expand_request(std::string_view request) {
  const auto named = std::ranges::find(named_requests(), name_in(request), &NamedRequest::name);
  if (named == named_requests().end()) return {std::string(request)};
  std::vector<std::string> metrics = named->metrics;
  json options = json::object();
  parse_option_list(options_in(request), options);
  for (const auto& [key, value] : options.items()) {
    bool is_taken = false;
    for (std::string& metric : metrics) {
      if (key != "call_type" &&
          std::ranges::count(find_entry(name_in(metric))->options, key, &Option::name) == 0)
        continue;
      if (options_in(metric).find(key + '=') != std::string_view::npos) continue;
      metric += fmt::format("{}{}={}", options_in(metric).empty() ? ':' : ',', key,
                            value.get<std::string>());
      is_taken = true;
    }
    if (!is_taken) fail("no metric of {} has the option {:?}", named->name, key);
  }
  return metrics;
}

void register_metric(std::string_view name, MetricFactory make) {
  const std::string key = normalized(name);
  if (key.empty() || key.find_first_of(":,=") != std::string::npos || !make)
    fail("cannot register {:?}: a metric needs a factory, and a name without ':', ',' or '='",
         name);
  const std::scoped_lock lock(registry().mutex);
  if (std::ranges::count(all_names(), key) > 0) fail("there is a metric {:?} already", key);
  registry().factories[key] = std::move(make);
}

std::shared_ptr<Metric> make_metric(std::string_view request) {
  const std::string name = name_in(request);
  if (std::ranges::count(named_requests(), name, &NamedRequest::name) > 0)
    fail("{} stands for several metrics; give it to a Task", name);
  json options = json::object();
  parse_option_list(options_in(request), options);
  const std::string new_name = take(options, "name");
  const std::string call_type = take(options, "call_type");
  const MetricEntry* entry = find_entry(name);
  std::shared_ptr<Metric> metric =
      entry == nullptr ? make_registered(name, options) : make_built_in(*entry, options);
  if (!call_type.empty()) {
    auto* stateful = dynamic_cast<StatefulMetric*>(metric.get());
    if (stateful == nullptr) fail("{} scores no outputs, so it has no call type", name);
    stateful->set_call_type(call_type);
  }
  if (!new_name.empty()) metric->set_name(new_name);
  return metric;
}

}  // namespace torchsmash
