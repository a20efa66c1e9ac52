// Pruning by weights and activations (Sun et al. 2023).
#include "torchsmash/algorithms/scored_pruning.h"

namespace torchsmash {
namespace {

void prune(WeightWork& work, const nlohmann::json& options) {
  const at::Tensor scores = work.matrix().abs().to(at::kFloat);
  if (const LayerInputs* inputs = work.varied_inputs("it was pruned by magnitude")) {
    // Among inputs that stayed zero, the floor lets the magnitudes decide.
    const at::Tensor norms = inputs->moments().mean_square.sqrt().clamp_min(1e-20);
    scores.mul_(for_each_row(norms, scores.size(0)));
  }
  work.keep_only(keep_within_rows(scores, options));
}

}  // namespace

nlohmann::json Wanda::to_json() const { return row_pruning_json(*this); }

Algorithm wanda_algorithm() {
  return {
      .name = Wanda::kName,
      .summary = "Prunes, in each row, the weights whose products with their inputs are smallest.",
      .stage = Stage::kPrune,
      .options = row_pruning_options(),
      .imply = imply_pruning,
      .needs = needs_inputs,
      .takes_inner_layers_only = true,
      .apply = prune};
}

}  // namespace torchsmash
