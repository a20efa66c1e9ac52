#pragma once

#include <map>
#include <memory>
#include <string>

#include "torchsmash/analysis/call_trace.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// The time that layers take on this machine. Those of one shape and format share a measurement.
class KernelTimes {
 public:
  /// Of all `uses` together. `packed` is null for the layer as it is.
  double milliseconds(const Layer& layer, const std::vector<LayerUse>& uses,
                      const std::shared_ptr<const PackedWeight>& packed, const std::string& format);

 private:
  std::map<std::string, double> known_;
};

/// The median of some runs.
double median_milliseconds(const std::function<void()>& run, double budget_milliseconds);

}  // namespace torchsmash
