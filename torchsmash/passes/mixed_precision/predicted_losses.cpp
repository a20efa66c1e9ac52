#include "torchsmash/passes/mixed_precision/predicted_losses.h"

#include <ATen/ATen.h>

#include "torchsmash/calibration/backpropagation.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

/// Returns what computes the change of one use's outputs, with the channels last.
std::function<at::Tensor()> change_of(const Layer& layer, const PackedWeight& packed,
                                      const WeightUse& use, Range rows) {
  const auto geometry = use.geometry == nullptr ? std::nullopt : std::optional(*use.geometry);
  return [&layer, &packed, x = use.input.detach().to(at::kFloat, false, /*copy=*/true), geometry,
          axis = use.output_axis, rows] {
    const at::Tensor error = packed.dequantize() - dense(layer.tensor()).detach();
    if (!geometry) return at::linear(x, error.movedim(axis, 0).slice(0, rows.begin, rows.end));
    const ConvolutionGeometry& g = *geometry;
    return at::convolution(x, error, {}, g.stride, g.padding, g.dilation, /*transposed=*/false,
                           std::vector<int64_t>(g.stride.size()), g.groups)
        .movedim(1, -1);
  };
}

}  // namespace

// The errors of different rows are independent, so their squares add up. Summing those is far less
// noisy than squaring the sum.
std::vector<std::optional<double>> predict_losses(const Model& model, const Replacements& trial,
                                                  const std::vector<Batch>& batches,
                                                  std::optional<int64_t> class_axis) {
  constexpr int64_t kMinTerms = 128;
  const std::vector<Layer>& layers = trial.layers;
  const auto count = std::ssize(batches);
  std::vector<bool> is_watched(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    const Usage& usage = layers[i].usage;
    is_watched[i] = trial.packed[i] != nullptr && usage.role != Role::kEmbedding && usage.fusable &&
                    count * trial.packed[i]->rows() >= kMinTerms;
  }
  const ScopedFloat32 as_float32(model, batches[0].inputs, ScopedFloat32::When::kOnUse);
  const InferenceScope scope(model);
  Backpropagation pass(
      model, scope, layers, is_watched, [&](const Batch&, const c10::IValue& returned) {
        return std::vector<Backpropagation::Target>{{select_output(model, returned), class_axis}};
      });
  std::vector<std::optional<double>> losses(layers.size());
  for (int64_t batch = 0; batch < count; ++batch) {
    std::vector<at::Tensor> slopes(layers.size());
    const auto watch = [&](size_t i, const WeightUse& use, Range rows) -> Backpropagation::Take {
      const PackedWeight& packed = *trial.packed[i];
      return [&, i, rows, change = change_of(layers[i], packed, use, rows)](const at::Tensor& g) {
        if (!slopes[i].defined()) slopes[i] = g.new_zeros({packed.rows()});
        slopes[i].slice(0, rows.begin, rows.end) += (change() * g).reshape({-1, g.size(-1)}).sum(0);
      };
    };
    if (!pass.run(batches[batch], batch, watch).empty())
      return std::vector<std::optional<double>>(layers.size());
    for (size_t i = 0; i < layers.size(); ++i) {
      if (!slopes[i].defined()) continue;
      const auto squares = slopes[i].square().sum().item<double>();
      losses[i] = losses[i].value_or(0) + squares / static_cast<double>(2 * count);
    }
  }
  for (std::optional<double>& loss : losses) {
    if (loss && !std::isnormal(*loss)) loss.reset();
  }
  return losses;
}

}  // namespace torchsmash
