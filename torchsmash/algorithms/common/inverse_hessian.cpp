#include <ATen/ATen.h>

#include "torchsmash/algorithms/common/error_feedback.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

constexpr double kCautiousDamping = 0.1;
constexpr double kMaxDamping = 10;

/// Returns a robust mean of the squared inputs for each group. Language models have outlier
/// channels thousands of times larger than the rest, which damping by the plain mean would drown.
at::Tensor typical_square(const at::Tensor& squares) {
  constexpr double kMaxOverMedian = 30;
  const at::Tensor median =
      std::get<0>(squares.masked_fill(squares.le(0), NAN).nanmedian(1, /*keepdim=*/true));
  // A group that got only zeros then has the identity for a Hessian.
  return at::minimum(squares, kMaxOverMedian * median).mean(1, /*keepdim=*/true).nan_to_num(1);
}

at::Tensor order_of(const at::Tensor& hessian, bool by_activation) {
  if (!by_activation) return at::arange(hessian.size(1));
  return hessian.diagonal(0, 1, 2).sum(0).argsort(/*stable=*/true, 0, /*descending=*/true);
}

/// The Hessian of the transformed inputs, with `added` on the diagonal of the plain ones.
at::Tensor damped(const at::Tensor& hessian, const at::Tensor& added,
                  const InputTransform& transform) {
  at::Tensor result = hessian.to(at::kDouble);
  result.diagonal(0, 1, 2).add_(added);
  result = transform.mix(result);
  return transform.is_identity() ? result : transform.mix(result.mT());
}

/// Returns the inverse's Cholesky factor, or an undefined tensor if `hessian` is not positive
/// definite.
at::Tensor inverse_factor(at::Tensor hessian, const at::Tensor& order) {
  // Factoring it from its last row on saves inverting it first.
  // Each step replaces the matrix, of which a wide layer's copies would set the peak memory.
  hessian = hessian.index_select(1, order.flip(0));
  hessian = in_order(hessian, order.flip(0));
  at::Tensor errors;
  std::tie(hessian, errors) = at::linalg_cholesky_ex(hessian);
  if (errors.any().item<bool>()) return {};
  hessian = hessian.flip({1, 2});
  at::Tensor inverse = at::zeros_like(hessian, at::MemoryFormat::Contiguous);
  inverse.diagonal(0, 1, 2).fill_(1);
  return at::linalg_solve_triangular_out(inverse, hessian, inverse, /*upper=*/true);
}

/// Whether errors would move the other weights by far more than their own size, to make up for a
/// huge channel through chance correlations with it.
bool amplifies_errors(const InverseHessian& inverse) {
  constexpr double kMaxGain = 1000;
  const at::Tensor gains = inverse.upper.norm(2, {2}) / inverse.upper.diagonal(0, 1, 2);
  return gains.square().mean().item<double>() > kMaxGain;
}

/// Counts the directions in which the data outweighs the damping, averaged over the groups.
double effective_rank(const InverseHessian& inverse, const InputTransform& transform,
                      const at::Tensor& damping) {
  const at::Tensor places = inverse.order.argsort();
  at::Tensor variances = at::zeros_like(damping);
  for (const at::Tensor& rows : inverse.upper.split(256, 1))
    variances += transform.fold(in_order(rows, places)).square().sum(1);
  return (1 - variances * damping).sum(1).mean().item<double>();
}

}  // namespace

at::Tensor in_order(const at::Tensor& values, const at::Tensor& order) {
  return values.gather(-1, order.expand_as(values));
}

std::optional<InverseHessian> invert_hessian(WeightWork& work, double damping, bool by_activation,
                                             std::string_view consequence) {
  const LayerInputs* inputs = work.usable_inputs(consequence);
  if (inputs == nullptr) return std::nullopt;
  const auto give_up = [&](const std::string& cause) {
    append(work.remark, fmt::format("{}, so {}", cause, consequence));
    return std::nullopt;
  };
  const int64_t columns = work.original.size(1);
  const int64_t patches = inputs->patches();
  const std::string scarce = fmt::format("the data gave it {} input{} for {} columns", patches,
                                         patches == 1 ? "" : "s", columns);
  if (8 * patches < columns) return give_up(scarce);
  const at::Tensor squares = inputs->hessian().diagonal(0, 1, 2).to(at::kDouble);
  if (!squares.isfinite().all().item<bool>()) return give_up("the squares of its inputs overflow");
  if (!squares.any().item<bool>()) return give_up("its inputs are all zero");

  const double asked = damping;
  std::string cause = patches < columns ? scarce : "";
  if (!cause.empty()) damping = std::max(damping, kCautiousDamping);
  const at::Tensor typical = typical_square(squares);
  const double most = kMaxDamping * (squares.mean(1, true) / typical).max().item<double>();
  while (damping <= std::max(most, kMaxDamping)) {
    // The second term outweighs the rounding of float32 sums in the largest channels.
    const at::Tensor added = damping * typical + 1e-5 * squares;
    at::Tensor hessian = damped(inputs->hessian(), added, work.transform);
    InverseHessian inverse{.order = order_of(hessian, by_activation)};
    inverse.upper = inverse_factor(std::move(hessian), inverse.order);
    const bool amplifies = inverse.upper.defined() && amplifies_errors(inverse);
    const bool is_sound =
        inverse.upper.defined() && !amplifies &&
        (damping >= kCautiousDamping ||
         32 * effective_rank(inverse, work.transform, added) >= static_cast<double>(columns));
    if (is_sound) {
      if (damping != asked)
        append(work.remark, fmt::format("{}, so the damping is {:.3g}", cause, damping));
      return inverse;
    }
    const bool is_uneven = amplifies && most > 10 * kMaxDamping;
    if (cause.empty())
      cause = is_uneven ? "its inputs differ hugely in size" : "its inputs are degenerate";
    damping = std::max(damping * (is_uneven ? 100 : 10), 1e-3);
  }
  return give_up(cause);
}

}  // namespace torchsmash
