#include "torchsmash/analysis/mac_counter.h"

#include <ATen/ExpandUtils.h>

#include <array>
#include <string_view>

#include "torchsmash/analysis/op_watcher.h"
#include "torchsmash/graph/op_table.h"

namespace torchsmash {
namespace {

using Formula = int64_t (*)(const OpCall&);

const at::Tensor& at_place(const OpCall& op, size_t place) {
  return op.arguments[place].toTensor();
}

/// Counts a broadcasting matmul of the arguments `kFirst` and `kFirst + 1`.
template <size_t kFirst>
int64_t matmul(const OpCall& op) {
  const at::Tensor& a = at_place(op, kFirst);
  const at::Tensor& b = at_place(op, kFirst + 1);
  const auto batch = [](const at::Tensor& x) {
    return x.sizes().slice(0, std::max<int64_t>(0, x.dim() - 2));
  };
  return c10::multiply_integers(at::infer_size(batch(a), batch(b))) *
         (a.dim() > 1 ? a.size(-2) : 1) * a.size(-1) * (b.dim() > 1 ? b.size(-1) : 1);
}

int64_t linear(const OpCall& op) {
  const at::Tensor& weight = at_place(op, 1);
  return at_place(op, 0).numel() * (weight.dim() > 1 ? weight.size(0) : 1);
}

int64_t convolution(const OpCall& op) {
  const at::Tensor& weight = at_place(op, 1);
  const bool is_transposed = op.arguments[6].toBool();
  return (is_transposed ? at_place(op, 0) : op.results[0].toTensor()).numel() *
         (weight.numel() / weight.size(0));
}

int64_t attention(const OpCall& op) {
  const at::Tensor& queries = at_place(op, 0);
  const at::Tensor& values = at_place(op, 2);
  return queries.numel() / queries.size(-1) * values.size(-2) *
         (queries.size(-1) + values.size(-1));
}

/// Counts PyTorch's fused attention: four projections and the two attention matmuls.
int64_t fused_attention(const OpCall& op) {
  const at::Tensor& queries = at_place(op, 0);
  const at::Tensor& keys = at_place(op, 1);
  const int64_t width = op.arguments[3].toInt();
  const int64_t length = keys.numel() / width / keys.size(0);
  return 2 * width * (queries.numel() + keys.numel()) + 2 * queries.numel() * length;
}

/// Each time step multiplies by each weight matrix once. The weights are the last tensor list among
/// the arguments.
int64_t recurrent(const OpCall& op) {
  int64_t elements = 0;
  for (const c10::IValue& argument : op.arguments) {
    if (!argument.isTensorList()) continue;
    elements = 0;
    for (const at::Tensor& weight : argument.toTensorVector())
      elements += weight.dim() == 2 ? weight.numel() : 0;
  }
  const at::Tensor& x = at_place(op, 0);
  return x.numel() / x.size(-1) * elements;
}

Formula formula_for(std::string_view op) {
  // In the order of `Macs`.
  constexpr std::array<Formula, 8> kFormulas = {nullptr,     linear,    matmul<0>,       matmul<1>,
                                                convolution, attention, fused_attention, recurrent};
  return kFormulas.at(static_cast<size_t>(op_info(op).macs));
}

}  // namespace

int64_t count_macs(const std::function<void()>& work) {
  int64_t total = 0;
  watch_ops(
      work, [](std::string_view op) { return formula_for(op) != nullptr; },
      [&](const OpCall& op) { total += formula_for(op.name)(op); });
  return total;
}

}  // namespace torchsmash
