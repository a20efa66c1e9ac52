// Activation-aware weight quantization (Lin et al. 2023).
#include "torchsmash/algorithms/channel_scales.h"
#include "torchsmash/algorithms/code_writer.h"
#include "torchsmash/algorithms/rounding_options.h"

namespace torchsmash {
namespace {

/// Enlarges the weights of large inputs, by the power of the inputs' size that rounds best.
void scale(WeightWork& work, const nlohmann::json& /*options*/) {
  constexpr int kPowers = 20;
  constexpr int64_t kTriedRows = 256;
  const LayerInputs* inputs =
      work.rounding ? work.varied_inputs("its inputs are not scaled") : nullptr;
  if (inputs == nullptr) return;
  const at::Tensor squares = inputs->moments().mean_square.mean(0);
  const at::Tensor sizes = cautious_sizes(squares.sqrt());
  const at::Tensor importance = (sizes / sizes.max()).square();
  const at::Tensor logs = relative_logs(by_channel(squares, work.channels).mean(0).sqrt());
  const int64_t rows = work.original.size(0);
  const at::Tensor sample = work.matrix().slice(0, 0, rows, rows / kTriedRows + 1).to(at::kFloat);

  // Rounding errors are independent, so the inputs' squares weigh them as the Hessian would.
  at::Tensor best;
  double least = INFINITY;
  for (int step = 0; step < kPowers; ++step) {
    const InputTransform trial{.scales = logs.mul(-1.0 * step / kPowers).exp()};
    const at::Tensor rounded =
        round_plainly(trial.unfold(sample), work.rounding->format).dequantize();
    const auto error = (trial.fold(rounded) - sample).square_().mv(importance).sum().item<double>();
    if (error < least)
      std::tie(least, best) = std::pair(error, step == 0 ? at::Tensor() : trial.scales);
  }
  if (best.defined()) work.scale_inputs(best);
  work.importance = work.transform.mix(importance.sqrt()).square();
}

}  // namespace

nlohmann::json Awq::to_json() const { return rounding_json(*this); }

Algorithm awq_algorithm() {
  return {
      .name = Awq::kName,
      .summary = "Scales large inputs down and their weights up, and then rounds with clipping.",
      .stage = Stage::kScale,
      .options = rounding_options({}),
      .imply = imply_rounding,
      .needs = needs_inputs,
      .rounding = rounding_of,
      .apply = scale};
}

}  // namespace torchsmash
