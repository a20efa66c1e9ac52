// Layer norms, alone or with the residual sum before them.
#include <ATen/ATen.h>

#include "torchsmash/graph/optimized/fused_kernels.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

/// Returns nothing unless the op normalizes rows of `width` floats.
std::optional<kernels::LayerNorm> layer_norm_of(const Operands& op, int64_t width) {
  const at::Tensor weight = op.tensor("weight");
  const at::Tensor bias = op.tensor("bias");
  if (op.per_axis("normalized_shape", 1, 1) != std::vector{width} ||
      !is_float_vector(weight, width) || (bias.defined() && !is_float_vector(bias, width)))
    return std::nullopt;
  return kernels::LayerNorm{std::span(weight.data_ptr<float>(), width),
                            bias.defined() ? bias.data_ptr<float>() : nullptr,
                            static_cast<float>(op["eps"].toDouble())};
}

/// `x` is contiguous, and `residual_of` takes the offset of a row in it.
at::Tensor normalized(const kernels::LayerNorm& norm, const at::Tensor& x,
                      c10::function_ref<kernels::Residual(int64_t)> residual_of) {
  at::Tensor y = empty_output(x.sizes());
  const int64_t width = x.size(-1);
  const float* const from = x.data_ptr<float>();
  auto* const to = y.data_ptr<float>();
  for_rows(x.numel() / width, width, [&](int64_t row, int64_t end) {
    for (int64_t at = row * width; at < end * width; at += width)
      active_kernels().layer_norm(norm, from + at, residual_of(at), to + at);
  });
  return y;
}

bool has_rows(const at::Tensor& x) {
  return x.defined() && is_plain_float(x) && x.dim() > 0 && x.numel() > 0;
}

/// Whether `part` broadcasts to `whole` by repeating as a whole, as a position embedding does.
bool repeats_in(at::IntArrayRef part, at::IntArrayRef whole) {
  if (part.size() > whole.size()) return false;
  while (part.size() > 1 && part[0] == 1) part = part.slice(1);
  return part == whole.slice(whole.size() - part.size());
}

}  // namespace

Computed run_layer_norm(const Graph& body, const Frame& frame, const Links& /*links*/) {
  const Operands op(body.nodes[0], frame);
  const at::Tensor x = op[0].toTensor();
  const auto norm = has_rows(x) ? layer_norm_of(op, x.size(-1)) : std::nullopt;
  if (!norm) return {};
  return {1, normalized(*norm, x.contiguous(), [](int64_t /*at*/) { return kernels::Residual(); })};
}

Computed run_sum_and_norm(const Graph& body, const Frame& frame, const Links& /*links*/) {
  const Operands add(body.nodes[0], frame);
  const at::Tensor x = add.tensor("self");
  const at::Tensor other = add.tensor("other");
  if (!has_rows(x) || !has_rows(other) || !repeats_in(other.sizes(), x.sizes()) ||
      !add["alpha"].toScalar().equal(1))
    return {};
  const int64_t width = x.size(-1);
  const auto norm = layer_norm_of(Operands(body.nodes.back(), frame), width);
  if (!norm) return {};
  at::Tensor sum = empty_output(x.sizes());
  if (body.nodes.size() == 3) {
    const c10::IValue sizes = Operands(body.nodes[1], frame)[1];
    if (!sizes.isList()) return {};
    sum =
        sum.view(c10::fmap(sizes.toListRef(), [](const c10::IValue& one) { return one.toInt(); }));
    if (sum.dim() == 0 || sum.size(-1) != width) return {};
  }
  const at::Tensor addend = other.contiguous();
  const std::span<const float> values(addend.data_ptr<float>(), addend.numel());
  auto* const sums = sum.data_ptr<float>();
  at::Tensor y = normalized(*norm, x.contiguous().view(sum.sizes()), [&](int64_t at) {
    return kernels::Residual{&values[at % values.size()], sums + at};
  });
  return {body.nodes.size(), std::move(y), std::move(sum)};
}

}  // namespace torchsmash
