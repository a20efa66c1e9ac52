#pragma once

#include <optional>

#include "torchsmash/algorithms/common/weight_work.h"

namespace torchsmash {

/// The damped Hessian of a layer's transformed inputs, as error feedback needs it.
struct InverseHessian {
  at::Tensor order;  ///< The columns in the order in which they are settled.

  /// Float64 [groups, columns, columns], in that order: the inverse is `upper^T upper`.
  at::Tensor upper;
};

/// `index_select` along the last axis, but faster.
at::Tensor in_order(const at::Tensor& values, const at::Tensor& order);

/// Raises `damping` for data that is scarce or degenerate. Gives nothing where even that does not
/// help. `work` gets a remark on either, which for the latter ends with `consequence`.
std::optional<InverseHessian> invert_hessian(WeightWork& work, double damping, bool by_activation,
                                             std::string_view consequence);

}  // namespace torchsmash
