// The sweep that GPTQ (Frantar et al. 2022) and SparseGPT (Frantar and Alistarh 2023) share: settle
// one column at a time, and move the later ones so that they make up for its error.
#pragma once

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/inverse_hessian.h"
#include "torchsmash/algorithms/common/scored_pruning.h"

namespace torchsmash {

/// The matrix to start from, as float32 [groups, rows, columns] in the sweep's order.
///
/// Against drift it moves towards the least-squares fit of the float model's outputs to these
/// inputs, which is what GPTAQ and Qronos aim at too. Going all the way would fit noise.
at::Tensor starting_point(const WeightWork& work, const InverseHessian& inverse);

template <typename Options>
void declare_feedback(OptionList& list, Options& options) {
  list.add("damping", options.damping, 0.01,
           "added to the Hessian's diagonal, as a share of its typical value", {0, 10});
  list.add("drift", options.drift,
           "also corrects the errors of earlier layers; takes twice as long");
}

/// `Algorithm::needs` for those options.
template <typename Options>
Needs feedback_needs(const Options& options) {
  return options.drift ? Needs::kReference : Needs::kInputs;
}

/// It prunes by `rule` too, whose pattern needs the columns in their own order.
/// Sets `work.weight` if the work has a rounding, and else `work.repaired`. Returns false, with a
/// remark that ends with `consequence`, if the values did not stay finite.
bool feed_back_errors(WeightWork& work, const InverseHessian& inverse, const PruningRule& rule,
                      std::string_view consequence);

}  // namespace torchsmash
