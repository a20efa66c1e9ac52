// The table of built-in metrics.
#pragma once

#include <vector>

#include "torchsmash/base/options.h"
#include "torchsmash/evaluation/metric.h"

namespace torchsmash {

struct MetricEntry {
  MetricInfo info;
  std::string summary;
  std::vector<Option> options;

  /// Creates the metric. The JSON object has a value for every option.
  std::function<std::shared_ptr<Metric>(const MetricInfo&, const nlohmann::json&)> make;
};

using MetricEntries = std::vector<MetricEntry>;

/// Returns a `MetricEntry::make` that constructs `M` from the info, the options and `more`.
template <typename M, typename... More>
auto maker(More... more) {
  return [=](const MetricInfo& info, const nlohmann::json& options) -> std::shared_ptr<Metric> {
    return std::make_shared<M>(info, options, more...);
  };
}

const MetricEntries& metric_table();

/// A name for a group of metrics. An option of the request goes to each metric that has it.
struct NamedRequest {
  std::string name;
  std::vector<std::string> metrics;
};

const std::vector<NamedRequest>& named_requests();

/// Returns the metrics of a named request, or `request` itself if it names no group.
std::vector<std::string> expand_request(std::string_view request);

MetricEntries class_metrics();
MetricEntries divergence_metrics();
MetricEntries signal_metrics();
MetricEntries image_metrics();
MetricEntries speech_metrics();
MetricEntries network_metrics();
MetricEntries speed_metrics();
MetricEntries memory_metrics();
MetricEntries size_metrics();
MetricEntries energy_metrics();

}  // namespace torchsmash
