// SmoothQuant (Xiao et al. 2022).
#include "torchsmash/algorithms/channel_scales.h"
#include "torchsmash/algorithms/rounding_options.h"

namespace torchsmash {
namespace {

void smooth(WeightWork& work, const nlohmann::json& options) {
  const LayerInputs* inputs = work.varied_inputs("its inputs are not scaled");
  if (inputs == nullptr) return;
  const auto alpha = options.at("alpha").get<double>();
  const at::Tensor of_inputs =
      relative_logs(by_channel(inputs->moments().peak, work.channels).amax(0));
  const at::Tensor of_weights =
      relative_logs(by_channel(work.matrix().abs(), work.channels).amax(0));
  work.scale_inputs(((1 - alpha) * of_weights - alpha * of_inputs).exp());
}

}  // namespace

nlohmann::json SmoothQuant::to_json() const {
  nlohmann::json options = rounding_json(*this);
  set_if_given(options, "alpha", alpha);
  return options;
}

Algorithm smoothquant_algorithm() {
  return {
      .name = SmoothQuant::kName,
      .summary = "Moves the inputs' outliers into the weights, so that both round well at 8 bits.",
      .stage = Stage::kScale,
      .options = rounding_options({{"alpha", 0.5, "how much the weights take over", {}, 0, 1}}, 8),
      .imply = imply_rounding,
      .needs = needs_inputs,
      .rounding = rounding_of,
      .apply = smooth};
}

}  // namespace torchsmash
