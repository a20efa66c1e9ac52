#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/error_feedback.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/scored_pruning.h"

namespace torchsmash {
namespace {

void imply_sparsegpt(nlohmann::json& options) {
  imply_pruning(options);
  imply_feedback(options);
}

void apply_sparsegpt(WeightWork& work, const SparseGpt& options) {
  constexpr std::string_view kFallback = "it was pruned by magnitude";
  const PruningRule rule{*options.sparsity, options.pattern};
  const auto inverse = invert_hessian(work, *options.damping, /*by_activation=*/false, kFallback);
  if (inverse && feed_back_errors(work, *inverse, rule, kFallback)) return;
  const at::Tensor sizes = work.original.abs().to(at::kFloat);
  work.keep_only(keep_within_rows(work.kept.defined() ? sizes * work.kept : sizes, rule));
}

}  // namespace

void SparseGpt::declare(OptionList& list) {
  declare_pruning(list, *this);
  declare_feedback(list, *this);
}

Algorithm sparsegpt_algorithm() {
  return {.name = SparseGpt::kName,
          .summary =
              "Prunes column by column, and compensates through the inverse Hessian; with a "
              "quantizer, does both at once.",
          .stage = Stage::kPrune,
          .options = options_of<SparseGpt>(),
          .imply = imply_sparsegpt,
          .needs = feedback_needs<SparseGpt>,
          .is_loss_aware = is_loss_aware<SparseGpt>,
          .takes_inner_layers_only = true,
          .apply = apply_sparsegpt};
}

}  // namespace torchsmash
