// Each gives a float32 score for each channel of each group, on the CPU.
#pragma once

#include "torchsmash/base/progress.h"
#include "torchsmash/passes/structured/coupling.h"

namespace torchsmash {

/// The squares of the weights that make a channel, times those of the weights that read it.
std::vector<at::Tensor> magnitude_importance(const std::vector<Layer>& layers,
                                             const Coupling& coupling);

/// The squared first-order change in the output when a channel goes (Molchanov et al. 2019). Labels
/// are drawn from the model's own class scores, and any other output is moved at random.
std::vector<at::Tensor> taylor_importance(const Model& model, const std::vector<Layer>& layers,
                                          const Coupling& coupling, const DataModule& data,
                                          const ProgressCallback& progress);

}  // namespace torchsmash
