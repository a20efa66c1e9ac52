// Shared code of the pruners that score each element and prune the lowest scores.
#pragma once

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"

namespace torchsmash {

/// Returns non-negative float32 scores for the rows of `weight` from `first` on.
using Scorer =
    std::function<at::Tensor(const WeightRows& weight, int64_t first, const at::Tensor& values)>;

/// What to prune, from the options of any pruner.
struct PruningRule {
  double sparsity = 0;
  NmPattern pattern = {};
  Scope scope = Scope::kLayer;
  std::array<int64_t, 2> block = {1, 1};
};

template <typename Options>
void declare_pruning(OptionList& list, Options& options) {
  list.add("sparsity", options.sparsity, 0.5, "the share to prune", {0, 1});
  if constexpr (requires { options.scope; }) {
    list.add("scope", options.scope, "global ranks all weights together",
             {.words = {"layer", "global"}});
    list.add("block", options.block, "outputs x inputs that are pruned together",
             {1, 4096, {}, 'x'});
  }
  list.add("pattern", options.pattern, "N:M keeps N of every M inputs", {1, 4096, {"none"}, ':'});
}

/// Returns a mask of the highest float32 `scores` in each row, or in each group of M if the rule
/// has an N:M pattern.
at::Tensor keep_within_rows(const at::Tensor& scores, const PruningRule& rule);

/// `Algorithm::imply` for an algorithm that uses `declare_pruning`.
void imply_pruning(nlohmann::json& options);

std::unique_ptr<Pruner> make_scored_pruner(Scorer scorer,
                                           const std::vector<const WeightRows*>& weights,
                                           const PruningRule& rule,
                                           const ProgressCallback& progress);

}  // namespace torchsmash
