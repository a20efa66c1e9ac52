#include "torchsmash/algorithms/common/scored_pruning.h"

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"

namespace torchsmash {
namespace {

/// The output of SplitMix64 (Steele et al. 2014) after `steps` steps from `state`.
uint64_t split_mix(uint64_t state, uint64_t steps) {
  uint64_t x = state + steps * 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EB;
  return x ^ (x >> 31U);
}

/// A score depends on the seed, the weight's name and the element's place alone, so it is the same
/// in every pass. Zeros come lowest, and so count towards the sparsity.
at::Tensor random_scores(uint64_t seed, const WeightRows& weight, int64_t first,
                         const at::Tensor& values) {
  for (const unsigned char letter : weight.name) seed = split_mix(seed, letter);
  const at::Tensor scores = at::empty(values.sizes(), at::kFloat);
  auto* const out = scores.data_ptr<float>();
  const int64_t start = first * values.size(1);
  for (int64_t i = 0, count = scores.numel(); i < count; ++i) {
    out[i] = static_cast<float>((split_mix(seed, start + i + 1) >> 40U) + 1);
  }
  return scores.masked_fill_(values.eq(0), 0);
}

std::unique_ptr<Pruner> make_random_pruner(const std::vector<const WeightRows*>& weights,
                                           const Random& options,
                                           const ProgressCallback& progress) {
  return make_scored_pruner(std::bind_front(random_scores, options.seed), weights,
                            {*options.sparsity, options.pattern, options.scope, options.block},
                            progress);
}

}  // namespace

void Random::declare(OptionList& list) {
  declare_pruning(list, *this);
  list.add("seed", seed, "the same seed prunes the same places");
}

Algorithm random_algorithm() {
  return {.name = Random::kName,
          .summary = "Prunes at random, as a baseline for other pruners.",
          .stage = Stage::kPrune,
          .options = options_of<Random>(),
          .imply = imply_pruning,
          .make_pruner = make_random_pruner};
}

}  // namespace torchsmash
