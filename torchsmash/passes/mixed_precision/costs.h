#pragma once

#include <map>
#include <memory>
#include <string>

#include "torchsmash/analysis/call_trace.h"
#include "torchsmash/passes/mixed_precision/problem.h"
#include "torchsmash/pipeline/pending_model.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Returns the cost of a layer as it is in `pending`, without its loss and its latency.
Cost cost_of(const PendingModel& pending, size_t layer, const CallTrace& trace);

/// Returns a problem whose only option for each layer is its state in `pending`.
Problem problem_of(const PendingModel& pending, const CallTrace& trace);

/// Returns the bit width of the layer's activations when they have no static quantization.
int usual_input_bits(const PendingModel& pending, size_t layer);

/// Measures the latency of layers on this machine. Layers of one shape and format share a
/// measurement.
class KernelTimes {
 public:
  /// Returns the total time of all `uses`. If `packed` is null, the layer is timed as it is.
  double milliseconds(const Layer& layer, const std::vector<LayerUse>& uses,
                      const std::shared_ptr<const PackedWeight>& packed, const std::string& format);

 private:
  std::map<std::string, double> cache_;
};

/// Returns the median time of several runs.
double median_milliseconds(const std::function<void()>& run, double budget_milliseconds);

}  // namespace torchsmash
