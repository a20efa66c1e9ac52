#include "torchsmash/algorithms/inverse_hessian.h"

#include <ATen/ATen.h>

#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"

namespace torchsmash {
namespace {

constexpr double kCautiousDamping = 0.1;
constexpr double kMostDamping = 10;

double knob(const char* name, double value) {
  const char* v = std::getenv(name);
  return v ? std::atof(v) : value;
}

/// The typical square of an input, for each group. Language models have a few channels that are
/// thousands of times the others, and damping by the plain mean would drown those others.
at::Tensor typical_square(const at::Tensor& squares) {
  const double kMostOverMedian = knob("K_TRIM", 30);
  const at::Tensor median =
      std::get<0>(squares.masked_fill(squares.le(0), NAN).nanmedian(1, /*keepdim=*/true));
  // A group that got only zeros then has the identity for a Hessian.
  return at::minimum(squares, kMostOverMedian * median).mean(1, /*keepdim=*/true).nan_to_num(1);
}

at::Tensor order_of(const at::Tensor& hessian, bool by_activation, int64_t size) {
  if (!by_activation) return at::arange(hessian.size(1));
  at::Tensor d = hessian.diagonal(0, 1, 2).sum(0);
  at::Tensor order = d.argsort(/*stable=*/true, 0, /*descending=*/true);
  if (knob("K_GAR", 0) == 0) return order;
  at::Tensor g = at::arange(d.size(0)).div(size, "floor");
  at::Tensor m = at::zeros({g.max().item<int64_t>() + 1}, d.options()).index_add_(0, g, d).take(g);
  return order.take(m.take(order).argsort(true, 0, true));
}

/// Undefined if `hessian` is not positive definite.
at::Tensor inverse_factor(const at::Tensor& hessian) {
  // Factoring it from its last row on saves inverting it first.
  const auto [lower, errors] = at::linalg_cholesky_ex(hessian.flip({1, 2}));
  if (errors.any().item<bool>()) return {};
  const at::Tensor identity = at::eye(hessian.size(1), hessian.options());
  return at::linalg_solve_triangular(lower.flip({1, 2}), identity, /*upper=*/true);
}

/// The directions in which the data outweighs the damping, in the mean over the groups.
double effective_rank(const InverseHessian& inverse, const InputTransform& transform,
                      const at::Tensor& damping) {
  const at::Tensor plain = transform.fold(inverse.upper.index_select(2, inverse.order.argsort()));
  return (1 - plain.square().sum(1) * damping).sum(1).mean().item<double>();
}

}  // namespace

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
  const std::string scarce =
      fmt::format("the data gave it {} inputs for {} columns", patches, columns);
  if (8 * patches < columns) return give_up(scarce);
  const at::Tensor hessian = inputs->hessian().to(at::kDouble);
  const at::Tensor squares = hessian.diagonal(0, 1, 2);
  if (!squares.isfinite().all().item<bool>()) return give_up("the squares of its inputs overflow");
  if (!squares.any().item<bool>()) return give_up("its inputs are all zero");

  const double asked = damping;
  std::string cause = patches < columns ? scarce : "";
  if (!cause.empty()) damping = std::max(damping, kCautiousDamping);
  for (; damping <= kMostDamping; damping = std::max(10 * damping, 1e-3)) {
    // The second term outweighs the rounding of float32 sums in the largest channels.
    const at::Tensor added = damping * typical_square(squares) + 1e-5 * squares;
    const at::Tensor mixed =
        work.transform.mix(work.transform.mix(hessian + at::diag_embed(added)).mT());
    InverseHessian inverse{.order = order_of(mixed, by_activation,
                                             work.rounding ? work.rounding->format.group_size : 1)};
    inverse.upper =
        inverse_factor(mixed.index_select(1, inverse.order).index_select(2, inverse.order));
    const bool is_sound =
        inverse.upper.defined() &&
        (damping >= kCautiousDamping ||
         32 * effective_rank(inverse, work.transform, added) >= static_cast<double>(columns));
    if (is_sound) {
      if (damping != asked)
        append(work.remark, fmt::format("{}, so the damping is {:.3g}", cause, damping));
      return inverse;
    }
    if (cause.empty()) cause = "its inputs are degenerate";
  }
  return give_up(cause);
}

}  // namespace torchsmash
