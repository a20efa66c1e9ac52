#include "torchsmash/calibration/importance.h"

#include <ATen/ATen.h>

#include "torchsmash/calibration/backpropagation.h"
#include "torchsmash/model/logits.h"

namespace torchsmash {
namespace {

/// Returns all float outputs. The default's bounds rate a relative squared error of 0.01 like a KL
/// divergence of 0.05.
std::vector<Backpropagation::Target> all_outputs(const Model& model, const Batch& batch,
                                                 const c10::IValue& returned,
                                                 const std::vector<Layer>& layers) {
  std::vector<Backpropagation::Target> targets;
  for (auto [path, values] : tensors_in(returned)) {
    const bool is_selected = values.is_same(select_output(model, returned));
    if (values.is_complex()) values = at::view_as_real(values.resolve_conj());
    if (!values.is_floating_point() || values.layout() != at::kStrided) continue;
    const auto axis = known_class_axis(model, batch, {values.detach(), path, is_selected}, layers);
    targets.push_back({values, axis, axis ? 1.0 : 5.0});
  }
  return targets;
}

/// Adds each channel's squares to `channels`, and returns their sum at each position.
at::Tensor add_squares(const at::Tensor& gradient, const at::Tensor& channels) {
  constexpr int64_t kElementsInCache = 1 << 17;
  const at::Tensor rows = gradient.reshape({-1, gradient.size(-1)});
  const at::Tensor total = at::zeros({rows.size(1)}, rows.options());
  std::vector<at::Tensor> sums;
  for (const at::Tensor& some : rows.split(kElementsInCache / rows.size(1) + 1)) {
    const at::Tensor squares = some.square().nan_to_num_(0, 0, 0);
    total.add_(squares.sum(0));
    sums.push_back(squares.sum(1));
  }
  channels.add_(total.cpu());
  return at::cat(sums).view(gradient.select(-1, 0).sizes()).unsqueeze(-1);
}

/// Turns squared gradients into weights. A few tokens would otherwise outweigh all others, and a
/// token with no gradient would count for nothing.
void normalize(LayerImportance& layer, const Collectives& collectives) {
  constexpr double kPower = 0.75;
  constexpr double kFloor = 0.05;
  const at::Tensor own = at::zeros({2}, at::kDouble);
  for (const std::vector<at::Tensor>& batch : layer.calls) {
    for (const at::Tensor& squares : batch) {
      own[0] += squares.pow_(kPower).sum(at::kDouble).item<double>();
      own[1] += squares.numel();
    }
  }
  const at::Tensor totals = collectives.sum(own);
  const auto mean = (totals[0] / totals[1]).item<double>();
  layer.rows = collectives.sum(layer.rows).cpu();
  if (!std::isnormal(static_cast<float>(mean))) layer = {};
  for (const std::vector<at::Tensor>& batch : layer.calls) {
    for (const at::Tensor& weights : batch) weights.mul_((1 - kFloor) / mean).add_(kFloor);
  }
}

/// Layers whose first calls in a batch read the same tensor, as a query, a key and a value do.
using Siblings = std::vector<size_t>;

/// Gives siblings the mean of their weights, so that they share one Hessian. That costs no
/// measurable quality.
void share_weights(const Siblings& siblings, int64_t batch, std::vector<LayerImportance>& layers) {
  if (siblings.size() < 2) return;
  std::vector<at::Tensor> all;
  for (const size_t i : siblings) {
    const at::Tensor own = layers[i].of_call(batch, 0);
    if (!own.defined() || own.numel() == 0) return;
    all.push_back(own);
  }
  const at::Tensor mean = at::stack(all).mean(0);
  for (const size_t i : siblings) layers[i].calls[batch][0] = mean;
}

}  // namespace

Importance find_importance(const Model& model, const InferenceScope& scope,
                           const std::vector<Layer>& layers, const std::vector<bool>& is_wanted,
                           const DataModule& data, const Collectives& collectives,
                           const ProgressCallback& progress) {
  const c10::InferenceMode for_any_caller(false);
  const at::NoGradGuard no_grad;
  Importance result{.layers = std::vector<LayerImportance>(layers.size())};
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!is_wanted[i]) continue;
    result.layers[i].rows = at::zeros({layers[i].tensor().size(layers[i].axes()[0])}, at::kFloat);
    result.layers[i].calls.resize(data.size());
  }
  Backpropagation pass(model, scope, layers, is_wanted,
                       [&](const Batch& batch, const c10::IValue& returned) {
                         return all_outputs(model, batch, returned, layers);
                       });
  std::vector<std::vector<Siblings>> siblings(data.size());
  const auto run = [&](int64_t batch) {
    at::Tensor last_input;
    const auto watch = [&](size_t i, const WeightUse& use, Range rows) -> Backpropagation::Take {
      LayerImportance& layer = result.layers[i];
      if (use.output_axis != layers[i].usage.output_axis || rows.end > layer.rows.size(0))
        return nullptr;
      const bool convolves = use.geometry != nullptr;
      const size_t call = layer.calls[batch].size();
      if (call == 0 && !convolves) {
        if (!use.input.is_same(std::exchange(last_input, use.input)))
          siblings[batch].emplace_back();
        siblings[batch].back().push_back(i);
      }
      layer.calls[batch].push_back(at::zeros({0}, at::kFloat));
      return [&layer, batch, call, rows, convolves](const at::Tensor& gradient) {
        const at::Tensor sums = add_squares(gradient, layer.rows.slice(0, rows.begin, rows.end));
        layer.calls[batch][call] = convolves ? sums.flatten(1) : sums;
      };
    };
    if (result.obstacle.empty()) result.obstacle = pass.run(data.batch(batch), batch, watch);
  };
  collectives.for_own_batches(data.size(), run, "Weighing the data", progress);
  result.obstacle = std::ranges::max(collectives.gather(result.obstacle));
  for (LayerImportance& layer : result.layers) {
    if (!result.obstacle.empty()) layer = {};
    if (layer.rows.defined()) normalize(layer, collectives);
  }
  const auto has_weights = [](const LayerImportance& layer) { return layer.rows.defined(); };
  if (result.obstacle.empty() && std::ranges::none_of(result.layers, has_weights))
    result.obstacle = "the gradients of all layers are zero";
  for (int64_t batch = 0; batch < data.size(); ++batch) {
    for (const Siblings& some : siblings[batch]) share_weights(some, batch, result.layers);
  }
  return result;
}

}  // namespace torchsmash
