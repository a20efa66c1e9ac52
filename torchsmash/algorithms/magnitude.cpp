#include "torchsmash/algorithms/common/scored_pruning.h"

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"

namespace torchsmash {
namespace {

std::unique_ptr<Pruner> make_magnitude_pruner(const std::vector<const WeightRows*>& weights,
                                              const Magnitude& options,
                                              const ProgressCallback& progress) {
  const auto magnitudes = [](const WeightRows&, int64_t, const at::Tensor& values) {
    return values.abs().to(at::kFloat);
  };
  return make_scored_pruner(magnitudes, weights,
                            {*options.sparsity, options.pattern, options.scope, options.block},
                            progress);
}

}  // namespace

void Magnitude::declare(OptionList& list) { declare_pruning(list, *this); }

Algorithm magnitude_algorithm() {
  return {.name = Magnitude::kName,
          .summary = "Prunes the smallest weights; needs no data.",
          .stage = Stage::kPrune,
          .options = options_of<Magnitude>(),
          .imply = imply_pruning,
          .make_pruner = make_magnitude_pruner};
}

}  // namespace torchsmash
