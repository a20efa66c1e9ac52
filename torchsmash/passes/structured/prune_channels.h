#pragma once

#include <string>
#include <vector>

#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/passes/structured/coupling.h"

namespace torchsmash {

/// The first two vectors have an item for each layer.
struct PrunedChannels {
  std::vector<at::Tensor> values;      ///< Undefined if it stays as it is.
  std::vector<std::string> obstacles;  ///< Why a chosen layer keeps all of its outputs.
  std::vector<std::string> warnings;
  int64_t macs_before = 0;
  int64_t macs_after = 0;
};

/// Removes channels that only `chosen` layers make. Leaves the model as it was.
PrunedChannels prune_channels(const Model& model, const std::vector<Layer>& layers,
                              const std::vector<bool>& chosen, const DataModule& data,
                              const Structured& options, const ProgressCallback& progress);

}  // namespace torchsmash
