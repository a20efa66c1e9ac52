// Half-quadratic quantization (Badri and Shaji 2023), with its published settings.
#include <cmath>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/code_writer.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/quantizer_options.h"
#include "torchsmash/weights/format/codes.h"

namespace torchsmash {
namespace {

constexpr int kRounds = 20;
constexpr float kNorm = 0.7F;
constexpr float kFirstPenalty = 10;
constexpr float kPenaltyGrowth = 1.01F;

/// Keeps the scale, and moves the offset so as to lower the errors' 0.7-norm, which outliers sway
/// less than they do the squares.
GroupLevels fit_offset(GroupLevels levels, std::span<const float> values, float highest) {
  if (!std::isnormal(levels.scale)) return levels;
  const float inverse = 1 / levels.scale;
  GroupLevels best = levels;
  float least = INFINITY;
  float penalty = kFirstPenalty;
  for (int round = 0; round < kRounds; ++round, penalty *= kPenaltyGrowth) {
    const float least_outlier = std::pow(penalty, 1 / (kNorm - 2));
    float total = 0;
    float pull = 0;
    for (const float value : values) {
      const float code = rounded(std::clamp((value - levels.offset) * inverse, 0.0F, highest));
      const float error = value - (levels.scale * code + levels.offset);
      const float size = std::abs(error);
      total += size;
      // What the shrinkage takes from the error is all that pulls on the offset.
      pull +=
          size <= least_outlier ? error : std::copysign(std::pow(size, kNorm - 1) / penalty, error);
    }
    if (total >= least) break;
    least = total;
    best = levels;
    levels.offset += pull / static_cast<float>(values.size());
  }
  return best;
}

void apply_hqq(WeightWork& work, OptionValues /*options*/) {
  const QuantScheme& format = work.quantization->format;
  const auto highest = static_cast<float>((1 << format.bits) - 1);
  work.weight = quantize_by_groups(
      work.matrix(), format, [highest](const CodeWriter& writer, auto values, int64_t) {
        return writer.stored(fit_offset(writer.spanning(values), values, highest));
      });
}

}  // namespace

void Hqq::declare(OptionList& list) { declare_format(list, *this, 4, 64); }

Algorithm hqq_algorithm() {
  return {
      .name = Hqq::kName,
      .summary = "Half-quadratic quantization: fits a float offset for each group; needs no data.",
      .stage = Stage::kQuantize,
      .options = options_of<Hqq>(),
      .quantization = quantization_of<Hqq>,
      .apply = apply_hqq};
}

}  // namespace torchsmash
