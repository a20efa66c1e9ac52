#include "torchsmash/algorithms/scored_pruning.h"

namespace torchsmash {
namespace {

std::unique_ptr<Pruner> make_pruner(const std::vector<const WeightRows*>& weights,
                                    const nlohmann::json& options,
                                    const ProgressCallback& progress) {
  const auto magnitudes = [](const WeightRows&, int64_t, const at::Tensor& values) {
    return values.abs().to(at::kFloat);
  };
  return make_scored_pruner(magnitudes, weights, options, progress);
}

}  // namespace

nlohmann::json Magnitude::to_json() const { return pruning_json(*this); }

Algorithm magnitude_algorithm() {
  return {.name = Magnitude::kName,
          .summary = "Prunes the smallest weights; needs no data.",
          .stage = Stage::kPrune,
          .options = pruning_options(),
          .imply = imply_pruning,
          .make_pruner = make_pruner};
}

}  // namespace torchsmash
