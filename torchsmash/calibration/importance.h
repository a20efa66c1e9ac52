// Loss-aware calibration: how much each token and each output of a layer matters to the model.
#pragma once

#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/distributed/collectives.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// Both tensors are undefined for a layer that no gradient reaches.
struct LayerImportance {
  /// The loss that a squared error causes in each of the weight's rows, in any unit.
  at::Tensor rows;

  /// For each batch and each call in it, `LayerCall::weights`. They average one.
  std::vector<std::vector<at::Tensor>> calls;

  at::Tensor of_call(int64_t batch, size_t call) const {
    return batch < std::ssize(calls) && call < calls[batch].size() ? calls[batch][call]
                                                                   : at::Tensor();
  }
};

struct Importance {
  std::vector<LayerImportance> layers;
  std::string obstacle;  ///< Why the model gives no gradient; empty if it gives one.
};

/// Runs each batch forward and backward. Each process gets the calls of its own batches alone.
Importance find_importance(const Model& model, const InferenceScope& scope,
                           const std::vector<Layer>& layers, const std::vector<bool>& is_wanted,
                           const DataModule& data, const Collectives& collectives,
                           const ProgressCallback& progress);

}  // namespace torchsmash
