#include "torchsmash/weights/dispatch/fused_ops.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

namespace torchsmash {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct SavedWeight : torch::CustomClassHolder {
  SavedWeight(std::shared_ptr<const PackedWeight> packed, Range range)
      : weight(std::move(packed)), rows(range) {}
  std::shared_ptr<const PackedWeight> weight;
  Range rows;
};

/// Dequantizes again in the backward pass, so that the graph keeps no dense copy of the weight.
struct PackedProduct : torch::autograd::Function<PackedProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const c10::intrusive_ptr<SavedWeight>& saved) {
    context->saved_data["weight"] = c10::IValue::make_capsule(saved);
    return saved->weight->multiply(x, saved->rows, {});
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = context->saved_data["weight"].toCapsule();
    const auto& saved = static_cast<const SavedWeight&>(*capsule);
    return {gradients[0].matmul(saved.weight->decode(saved.rows, gradients[0].scalar_type())), {}};
  }
};

/// Computes an ungrouped convolution as im2col and a matmul, which autograd can differentiate.
at::Tensor convolve_patches(const std::shared_ptr<const PackedWeight>& weight, const at::Tensor& x,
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

/// The kernels read memory, in which a negated view has the wrong sign.
at::Tensor in_memory(const at::Tensor& values) {
  return values.defined() && values.is_neg() ? values.resolve_neg() : values;
}

}  // namespace

bool needs_gradient(const at::Tensor& x, const at::Tensor& bias) {
  return at::GradMode::is_enabled() &&
         (x.requires_grad() || (bias.defined() && bias.requires_grad()));
}

at::Tensor fused_linear(const std::shared_ptr<const PackedWeight>& weight, Range rows,
                        const at::Tensor& x, const at::Tensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!needs_gradient(x, bias)) return weight->multiply(in_memory(x), rows, in_memory(bias));
  const at::Tensor y =
      PackedProduct::apply(in_memory(x), c10::make_intrusive<SavedWeight>(weight, rows));
  return bias.defined() ? y + bias : y;
}

at::Tensor fused_convolution(const std::shared_ptr<const PackedWeight>& weight, const at::Tensor& x,
                             const at::Tensor& bias, const ConvolutionGeometry& geometry,
                             at::MemoryFormat format) {
  if (needs_gradient(x, bias))
    return convolve_patches(weight, x, bias, geometry).contiguous(format);
  return weight->convolve(in_memory(x), in_memory(bias), geometry,
                          format != at::MemoryFormat::Contiguous);
}

void prepare_dense_convolution(const PackedWeight& weight, at::Tensor& x, at::Tensor& bias) {
  if (const InputTransform& transform = weight.transform(); !transform.is_linear()) {
    const at::Tensor plain = x.detach();
    const at::Tensor changed =
        transform.unmix(transform.apply(plain.movedim(1, -1).to(at::kFloat).contiguous()));
    const at::Tensor filtered = at::empty_like(plain).copy_(changed.movedim(-1, 1));
    x = x.requires_grad() ? filtered + (x - plain) : filtered;
  }
  if (!weight.output_bias().defined()) return;
  const at::Tensor correction = weight.output_bias().to(x.scalar_type());
  bias = bias.defined() ? bias + correction : correction;
}

}  // namespace torchsmash
