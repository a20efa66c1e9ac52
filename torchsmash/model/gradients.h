#pragma once

#include <functional>
#include <vector>

#include "torchsmash/model/inference.h"
#include "torchsmash/runtime/module_tensors.h"

namespace torchsmash {

/// Returns the gradient of a loss with respect to the model's selected output, which it receives as
/// float32.
using LossGradient = std::function<at::Tensor(const at::Tensor& output)>;

/// Returns the loss's float32 gradient for each of `wanted`, which is undefined where the output
/// does not depend on it. The tensors keep their own gradients and flags.
std::vector<at::Tensor> gradients_of(const Model& model, const InferenceScope& scope,
                                     const std::vector<at::Tensor>& inputs,
                                     const std::vector<const ModuleTensor*>& wanted,
                                     const LossGradient& loss);

}  // namespace torchsmash
