// Channel importance. Each function returns a float32 score for each channel of each group, on the
// CPU.
#pragma once

#include "torchsmash/base/progress.h"
#include "torchsmash/passes/structured/coupling.h"

namespace torchsmash {

/// Scores a channel by the squared norm of the weights that produce it, times that of the weights
/// that read it.
std::vector<at::Tensor> magnitude_importance(const std::vector<Layer>& layers,
                                             const Coupling& coupling);

/// Scores a channel by the squared first-order change in the output when it is removed (Molchanov
/// et al. 2019). Labels are sampled from the model's own class scores, and any other output gets a
/// random gradient.
std::vector<at::Tensor> taylor_importance(const Model& model, const std::vector<Layer>& layers,
                                          const Coupling& coupling, const DataModule& data,
                                          const ProgressCallback& progress);

}  // namespace torchsmash
