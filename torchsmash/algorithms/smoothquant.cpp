// SmoothQuant (Xiao et al. 2022).
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/channel_scales.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/quantizer_options.h"

namespace torchsmash {
namespace {

void apply_smoothquant(WeightWork& work, const SmoothQuant& options) {
  const LayerInputs* inputs = work.varied_inputs("its inputs are not scaled");
  if (inputs == nullptr) return;
  const auto alpha = *options.alpha;
  const at::Tensor of_inputs =
      relative_logs(by_channel(inputs->moments().peak, work.channels).amax(0));
  const at::Tensor of_weights =
      relative_logs(by_channel(work.matrix().abs(), work.channels).amax(0));
  work.scale_inputs(((1 - alpha) * of_weights - alpha * of_inputs).exp());
}

}  // namespace

void SmoothQuant::declare(OptionList& list) {
  declare_format(list, *this, 8);
  list.add("alpha", alpha, 0.5, "the migration strength", {0, 1});
}

Algorithm smoothquant_algorithm() {
  return {
      .name = SmoothQuant::kName,
      .summary =
          "Migrates activation outliers into the weights, so that both quantize well to 8 bits.",
      .stage = Stage::kScale,
      .options = options_of<SmoothQuant>(),
      .imply = imply_quantization,
      .needs = needs_inputs,
      .quantization = quantization_of<SmoothQuant>,
      .apply = apply_smoothquant};
}

}  // namespace torchsmash
