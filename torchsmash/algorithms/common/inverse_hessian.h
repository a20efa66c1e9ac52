#pragma once

#include <optional>

#include "torchsmash/algorithms/common/weight_work.h"

namespace torchsmash {

/// The Cholesky factor of the inverse of the damped Hessian of a layer's transformed inputs.
struct InverseHessian {
  at::Tensor order;  ///< The columns in the order in which the sweep processes them.

  /// Float64 [groups, columns, columns], in that order: the inverse is `upper^T upper`.
  at::Tensor upper;
};

/// Is equivalent to `index_select` along the last axis, but faster.
at::Tensor in_order(const at::Tensor& values, const at::Tensor& order);

/// Raises `damping` if the data is scarce or degenerate, and returns nothing if that does not help.
/// Both cases add a remark to `work`, which in the second case ends with `consequence`.
std::optional<InverseHessian> invert_hessian(WeightWork& work, double damping, bool by_activation,
                                             std::string_view consequence);

}  // namespace torchsmash
