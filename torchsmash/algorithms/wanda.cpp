// Pruning by weights and activations (Sun et al. 2023).
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/scored_pruning.h"

namespace torchsmash {
namespace {

void apply_wanda(WeightWork& work, const Wanda& options) {
  const at::Tensor scores = work.matrix().abs().to(at::kFloat);
  if (const LayerInputs* inputs = work.varied_inputs("it was pruned by magnitude")) {
    // Among inputs that stayed zero, the floor lets the magnitudes decide.
    const at::Tensor norms = inputs->moments().mean_square.sqrt().clamp_min(1e-20);
    scores.mul_(for_each_row(norms, scores.size(0)));
  }
  work.keep_only(keep_within_rows(scores, {*options.sparsity, options.pattern}));
}

}  // namespace

void Wanda::declare(OptionList& list) { declare_pruning(list, *this); }

Algorithm wanda_algorithm() {
  return {.name = Wanda::kName,
          .summary = "Prunes each row by weight magnitude times activation norm.",
          .stage = Stage::kPrune,
          .options = options_of<Wanda>(),
          .imply = imply_pruning,
          .needs = needs_inputs,
          .takes_inner_layers_only = true,
          .apply = apply_wanda};
}

}  // namespace torchsmash
