#include "torchsmash/weights/fused_ops.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

namespace torchsmash {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor as_contiguous_float(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return (tensor.scalar_type() == at::kFloat ? tensor : tensor.to(at::kFloat)).contiguous();
}

at::Tensor multiply(const PackedWeight& weight, Range rows, const at::Tensor& x,
                    const at::Tensor& bias) {
  const at::Tensor y = weight.multiply(as_contiguous_float(x), rows, as_contiguous_float(bias));
  return x.scalar_type() == at::kFloat ? y : y.to(x.scalar_type());
}

struct SavedWeight : torch::CustomClassHolder {
  SavedWeight(std::shared_ptr<const PackedWeight> packed, Range range)
      : weight(std::move(packed)), rows(range) {}
  std::shared_ptr<const PackedWeight> weight;
  Range rows;
};

/// Dequantizes again on the way back, so that the graph keeps no dense copy of the weight.
struct PackedProduct : torch::autograd::Function<PackedProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const c10::intrusive_ptr<SavedWeight>& saved) {
    context->saved_data["weight"] = c10::IValue::make_capsule(saved);
    return multiply(*saved->weight, saved->rows, x, {});
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = context->saved_data["weight"].toCapsule();
    const auto& saved = static_cast<const SavedWeight&>(*capsule);
    const at::Tensor values = saved.weight->gather(at::arange(saved.rows.begin, saved.rows.end));
    return {gradients[0].matmul(values.to(gradients[0].scalar_type())), {}};
  }
};

/// [batch, channels, ...] as a view [batch, positions..., kernel positions..., channels].
at::Tensor patches_of(const at::Tensor& x, at::IntArrayRef kernel,
                      const ConvolutionGeometry& geometry) {
  const auto spatial = std::ssize(kernel);
  std::vector<int64_t> pads = {0, 0};
  for (int64_t axis = spatial - 1; axis >= 0; --axis) {
    pads.insert(pads.end(), 2, geometry.padding[axis]);
  }
  at::Tensor patches = at::constant_pad_nd(x.movedim(1, -1).contiguous(), pads);
  for (int64_t axis = 0; axis < spatial; ++axis) {
    const int64_t step = geometry.dilation[axis];
    const int64_t reach = (kernel[axis] - 1) * step + 1;
    patches = patches.unfold(1 + axis, reach, geometry.stride[axis]).slice(-1, 0, reach, step);
  }
  return patches.movedim(1 + spatial, -1);
}

}  // namespace

at::Tensor fused_linear(const std::shared_ptr<const PackedWeight>& weight, Range rows,
                        const at::Tensor& x, const at::Tensor& bias) {
  const bool needs_gradient =
      at::GradMode::is_enabled() && (x.requires_grad() || (bias.defined() && bias.requires_grad()));
  if (!needs_gradient) return multiply(*weight, rows, x, bias);
  const at::Tensor y = PackedProduct::apply(x, c10::make_intrusive<SavedWeight>(weight, rows));
  return bias.defined() ? y + bias : y;
}

at::Tensor fused_convolution(const std::shared_ptr<const PackedWeight>& weight, const at::Tensor& x,
                             const at::Tensor& bias, const ConvolutionGeometry& geometry) {
  const at::Tensor patches = patches_of(x, at::IntArrayRef(weight->shape()).slice(2), geometry);
  // Patches repeat each input many times, so they are copied a part at a time: some samples, or
  // some lines of one large sample.
  const auto in_parts = [](const at::Tensor& whole, int64_t axis, const auto& compute) {
    constexpr int64_t kPatchElements = 4 << 20;
    const int64_t size = std::max<int64_t>(1, kPatchElements * whole.size(axis) / whole.numel());
    std::vector<at::Tensor> results;
    for (const at::Tensor& part : whole.split(size, axis)) results.push_back(compute(part));
    return results.size() == 1 ? results[0] : at::cat(results, axis);
  };
  const auto of_lines = [&](const at::Tensor& lines) {
    return fused_linear(weight, {0, weight->rows()}, lines.flatten(x.dim() - 1), bias);
  };
  const auto of_samples = [&](const at::Tensor& samples) { return in_parts(samples, 1, of_lines); };
  return in_parts(patches, 0, of_samples).movedim(-1, 1);
}

}  // namespace torchsmash
