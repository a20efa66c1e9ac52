// A randomized Hadamard rotation, as in QuIP# and QuaRot, by blocks.
#include <bit>
#include <numeric>
#include <random>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

void imply_hadamard(nlohmann::json& options) {
  if (!std::has_single_bit(options.value("block", uint64_t{2})))
    fail("block must be a power of two, not {}", options["block"].dump());
}

/// Without random signs, inputs that are all positive would pile up in one channel of each block.
at::Tensor random_signs(int64_t count) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): all rows of a weight must get the same signs.
  std::mt19937 random(0);
  std::vector<float> signs(count);
  for (float& sign : signs) sign = random() % 2 == 0 ? 1 : -1;
  return at::tensor(signs);
}

void apply_hadamard(WeightWork& work, const Hadamard& options) {
  const int64_t block = std::gcd(work.channels, *options.block);
  if (work.will_be_pruned || block == 1) {
    append(work.advice,
           block > 1 ? "not rotated, which would fill in its zeros"
           : work.channels == 1
               ? "not rotated, as each output reads a single channel"
               : fmt::format("not rotated, as each output reads an odd number of channels, {}",
                             work.channels));
    return;
  }
  work.scale_inputs(random_signs(work.channels));
  work.transform.rotation = block;
  if (work.importance.defined()) work.importance = at::ones_like(work.importance);
}

}  // namespace

void Hadamard::declare(OptionList& list) {
  list.add("block", block, 128, "the largest rotation block; a power of two", {2, 4096});
}

Algorithm hadamard_algorithm() {
  return {.name = Hadamard::kName,
          .summary =
              "Rotates weights and activations ahead of a quantizer, which spreads outliers; needs "
              "no data.",
          .stage = Stage::kRotate,
          .options = options_of<Hadamard>(),
          .imply = imply_hadamard,
          .apply = apply_hadamard};
}

}  // namespace torchsmash
