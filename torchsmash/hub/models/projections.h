// A transformer's linear layers. For one token on the CPU, those with packed weights go straight
// to the kernels, because dispatching a small layer takes about as long as running it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/linear.h>
#include <torch/nn/modules/linear.h>

namespace torchsmash::hub {

/// Applies the layer, whose `forward` would dispatch two more ops for the same result.
inline at::Tensor project(const torch::nn::Linear& layer, const at::Tensor& x) {
  return at::linear(x, layer->weight, layer->bias);
}

/// Returns `project(layer, x) + residual`.
at::Tensor project_and_add(const torch::nn::Linear& layer, const at::Tensor& x,
                           const at::Tensor& residual);

using Projected = c10::SmallVector<at::Tensor, 3>;

/// Applies each layer to `x`. With a `head_size`, the results are [..., heads, head size].
Projected project_each(c10::ArrayRef<const torch::nn::LinearImpl*> layers, const at::Tensor& x,
                       int64_t head_size = 0);

}  // namespace torchsmash::hub
