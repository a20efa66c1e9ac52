// Activation-aware weight quantization (Lin et al. 2023).
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/channel_scales.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/quantizer_options.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

/// Scales up the weights of large activations, by the power of the activations' magnitude that
/// gives the least quantization error.
void apply_awq(WeightWork& work, OptionValues /*options*/) {
  constexpr int kPowers = 20;
  constexpr int64_t kTriedRows = 256;
  if (!work.quantization)
    return append(work.remark,
                  "its quantizer names no integer format, so its inputs are not scaled");
  const LayerInputs* inputs = work.varied_inputs("its inputs are not scaled");
  if (inputs == nullptr) return;
  const at::Tensor squares = inputs->moments().mean_square.mean(0);
  const at::Tensor sizes = cautious_sizes(squares.sqrt());
  const at::Tensor importance = (sizes / sizes.max()).square();
  const at::Tensor logs = relative_logs(by_channel(squares, work.channels).mean(0).sqrt());
  const int64_t rows = work.original.size(0);
  const at::Tensor sample = work.matrix().slice(0, 0, rows, rows / kTriedRows + 1).to(at::kFloat);

  // Quantization errors are independent, so the squared inputs weigh them as the Hessian would.
  at::Tensor best;
  double least = INFINITY;
  for (int step = 0; step < kPowers; ++step) {
    const InputTransform trial{.scales = logs.mul(-1.0 * step / kPowers).exp()};
    const at::Tensor quantized =
        quantize_rtn(trial.unfold(sample), work.quantization->format).dequantize();
    const auto error =
        (trial.fold(quantized) - sample).square_().mv(importance).sum().item<double>();
    if (error < least)
      std::tie(least, best) = std::pair(error, step == 0 ? at::Tensor() : trial.scales);
  }
  if (best.defined()) work.scale_inputs(best);
  work.importance = work.transform.mix(importance.sqrt()).square();
}

}  // namespace

void Awq::declare(OptionList& list) { declare_format(list, *this); }

Algorithm awq_algorithm() {
  return {
      .name = Awq::kName,
      .summary =
          "Activation-aware quantization: scales salient channels, then quantizes with clipping.",
      .stage = Stage::kScale,
      .options = options_of<Awq>(),
      .imply = imply_quantization,
      .needs = needs_inputs,
      .quantization = quantization_of<Awq>,
      .apply = apply_awq};
}

}  // namespace torchsmash
