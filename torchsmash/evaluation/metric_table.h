// The metrics that come with the library.
#pragma once

#include <vector>

#include "torchsmash/base/options.h"
#include "torchsmash/evaluation/metric.h"

namespace torchsmash {

struct MetricEntry {
  MetricInfo info;
  std::string summary;
  std::vector<Option> options;

  /// Gets a value for every option.
  std::function<std::shared_ptr<Metric>(const MetricInfo&, const nlohmann::json&)> make;
};

using MetricEntries = std::vector<MetricEntry>;

/// For `MetricEntry::make`: a class that is built from those two arguments, and then from `more`.
template <typename M, typename... More>
auto maker(More... more) {
  return [=](const MetricInfo& info, const nlohmann::json& options) -> std::shared_ptr<Metric> {
    return std::make_shared<M>(info, options, more...);
  };
}

const MetricEntries& metric_table();

/// A name for several metrics, each of which gets those of its options that it has.
struct NamedRequest {
  std::string name;
  std::vector<std::string> metrics;
};

const std::vector<NamedRequest>& named_requests();

/// The metrics of a named request, or else `request` itself.
std::vector<std::string> expand_request(std::string_view request);

MetricEntries class_metrics();
MetricEntries divergence_metrics();
MetricEntries signal_metrics();
MetricEntries image_metrics();
MetricEntries network_metrics();
MetricEntries speed_metrics();
MetricEntries memory_metrics();
MetricEntries size_metrics();
MetricEntries energy_metrics();

}  // namespace torchsmash
