// The sweep that GPTQ (Frantar et al. 2022) and SparseGPT (Frantar and Alistarh 2023) share. It
// quantizes or prunes one column at a time, and updates the later columns to compensate the error.
#pragma once

#include <optional>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/scored_pruning.h"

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

/// Returns the matrix to start from, as float32 [groups, rows, columns] in the sweep's order.
///
/// With drift correction it moves towards the least-squares fit of the float model's outputs to
/// these inputs, which GPTAQ and Qronos also aim at. Going all the way would fit noise.
at::Tensor starting_point(const WeightWork& work, const InverseHessian& inverse);

template <typename Options>
void declare_feedback(OptionList& list, Options& options) {
  list.add("damping", options.damping, 0.01,
           "added to the Hessian's diagonal, as a share of its typical value", {0, 10});
  list.add("drift", options.drift,
           "also corrects the errors of earlier layers; takes twice as long");
  list.add("loss_aware", options.loss_aware,
           "weighs tokens and outputs by their effect on the model's output; means damping=0.2");
}

/// `Algorithm::imply` for the options of `declare_feedback`.
void imply_feedback(nlohmann::json& options);

template <typename Options>
bool is_loss_aware(const Options& options) {
  return options.loss_aware;
}

/// `Algorithm::needs` for an algorithm that uses `declare_feedback`.
template <typename Options>
Needs feedback_needs(const Options& options) {
  return options.drift ? Needs::kReference : Needs::kInputs;
}

/// Runs the sweep, and also prunes by `rule`. An N:M pattern needs the columns in their original
/// order. Sets `work.weight` if `work.quantization` is set, and `work.repaired` otherwise. If the
/// values overflow, it adds a remark that ends with `consequence` and returns false.
bool feed_back_errors(WeightWork& work, const InverseHessian& inverse, const PruningRule& rule,
                      std::string_view consequence);

}  // namespace torchsmash
