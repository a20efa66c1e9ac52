#include "torchsmash/hub/models/projections.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>

#include "torchsmash/hub/models/layer_steps.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/packed/shared_input.h"

namespace torchsmash::hub {
namespace {

using Layers = c10::ArrayRef<const torch::nn::LinearImpl*>;

at::DimVector result_sizes(const at::Tensor& x, int64_t rows, int64_t head_size) {
  at::DimVector sizes(x.sizes());
  sizes.back() = head_size == 0 ? rows : rows / head_size;
  if (head_size != 0) sizes.push_back(head_size);
  return sizes;
}

/// Returns nothing unless `x` is one token, and the kernels take all the layers. `residual` may be
/// null.
Projected project_token(Layers layers, const at::Tensor& x, int64_t head_size,
                        const float* residual) {
  if (x.numel() != x.size(-1) || !takes_fused_steps(x) ||
      at::autocast::is_autocast_enabled(at::kCPU))
    return {};
  Projected results;
  c10::SmallVector<CpuMatmul::Matvec, 3> products;
  c10::SmallVector<std::shared_ptr<const PackedWeight>, 3> weights;
  for (const torch::nn::LinearImpl* layer : layers) {
    const PackedWeight* const weight = weights.emplace_back(unobserved_packed(layer->weight)).get();
    const at::Tensor& bias = layer->bias;
    if (weight == nullptr || weight->axes()[0] != 0 || weight->columns() != x.numel() ||
        (head_size != 0 && weight->rows() % head_size != 0) ||
        (bias.defined() && !is_float_vector(bias, weight->rows())))
      return {};
    results.emplace_back(
        at::detail::empty_cpu(result_sizes(x, weight->rows(), head_size), at::kFloat));
    const std::optional<CpuMatmul::Matvec> product =
        weight->as_matvec({.rows = {0, weight->rows()},
                           .bias = bias.defined() ? bias.data_ptr<float>() : nullptr,
                           .y = results.back().data_ptr<float>(),
                           .epilogue = {.residual = residual}});
    if (!product) return {};
    products.push_back(*product);
  }
  for (const auto& weight : weights) ++weight->calls().fused;
  CpuMatmul::run_jointly(x.data_ptr<float>(), {products.data(), products.size()});
  return results;
}

}  // namespace

at::Tensor project_and_add(const torch::nn::Linear& layer, const at::Tensor& x,
                           const at::Tensor& residual) {
  if (takes_fused_steps(residual) && residual.numel() == layer->weight.size(0)) {
    Projected sum = project_token(layer.get(), x, 0, residual.data_ptr<float>());
    if (!sum.empty()) return std::move(sum[0]);
  }
  return project(layer, x).add_(residual);
}

Projected project_each(Layers layers, const at::Tensor& x, int64_t head_size) {
  Projected results = project_token(layers, x, head_size, nullptr);
  if (!results.empty()) return results;
  const SharedInput shared(x);
  for (const torch::nn::LinearImpl* layer : layers) {
    const at::Tensor y = at::linear(x, layer->weight, layer->bias);
    results.push_back(head_size == 0 ? y : y.view(result_sizes(x, y.size(-1), head_size)));
  }
  return results;
}

}  // namespace torchsmash::hub
