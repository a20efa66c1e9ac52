#include "torchsmash/model/logits.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/scoped_float32.h"

namespace torchsmash {
namespace {

bool could_be_scores(const at::Tensor& values) {
  return values.is_floating_point() && values.dim() >= 2 && values.numel() > 0;
}

bool is_near_one(const at::Tensor& totals, const at::Tensor& values) {
  return (totals - 1).abs().max().item<double>() < (values.element_size() < 4 ? 1e-2 : 1e-4);
}

/// Whether the output has a vector for each token of the first input.
bool follows_tokens(const Batch& batch, const at::Tensor& values) {
  const at::Tensor& first = batch.inputs.at(0);
  return first.defined() && !first.is_floating_point() && first.dim() > 0 &&
         first.sizes() == values.sizes().slice(0, values.dim() - 1);
}

/// The axes without which the scores have the shape of the labels.
std::vector<int64_t> axes_that_fit(const at::Tensor& labels, const at::Tensor& scores) {
  std::vector<int64_t> axes;
  for (int64_t axis = 1; axis < scores.dim(); ++axis) {
    const at::Tensor kept = scores.narrow(axis, 0, 1);
    if (scores.size(axis) > 1 &&
        (labels.sizes() == kept.sizes() || labels.sizes() == kept.squeeze(axis).sizes()))
      axes.push_back(axis);
  }
  return axes;
}

int64_t named_axis(const Model& model, const at::Tensor& values, int64_t axis) {
  if (axis < -values.dim() || axis >= values.dim() || !values.is_floating_point() ||
      values.size(axis) < 2) {
    fail("the class axis {} does not suit the output of {}, which is {} of shape {}", axis,
         model.name(), c10::toString(values.scalar_type()), values.sizes().vec());
  }
  return axis < 0 ? axis + values.dim() : axis;
}

bool has_regression_targets(const Batch& batch) {
  const at::Tensor& labels = batch.labels;
  return labels.defined() && labels.is_floating_point() &&
         (labels.dim() < 2 || labels.min().item<double>() < 0 || !are_probabilities(labels, -1));
}

}  // namespace

bool are_probabilities(const at::Tensor& values, int64_t axis) {
  if (values.size(axis) < 2) return false;
  if (values.min().item<double>() >= 0)
    return is_near_one(values.sum(axis, false, at::kDouble), values);
  return values.max().item<double>() <= 0 &&
         is_near_one(values.exp().sum(axis, false, at::kDouble), values);
}

Output selected_output(const Model& model, const c10::IValue& returned) {
  Output output{select_output(model, returned)};
  for (const auto& [path, tensor] : tensors_in(returned)) {
    if (tensor.is_same(output.values) && !output.path.ends_with("logits")) output.path = path;
  }
  if (output.values.is_complex()) output.values = at::view_as_real(output.values.resolve_conj());
  return output;
}

std::optional<int64_t> known_class_axis(const Model& model, const Batch& batch,
                                        const Output& output, std::span<const Layer> layers) {
  const at::Tensor& values = output.values;
  if (const std::optional<int64_t> named = model.class_axis(); named && output.is_selected)
    return named_axis(model, values, *named);
  if (!could_be_scores(values)) return std::nullopt;
  const int64_t last = values.dim() - 1;
  if (output.is_selected && batch.labels.defined()) {
    if (has_regression_targets(batch)) return std::nullopt;
    if (!batch.labels.is_floating_point()) {
      if (batch.labels.sizes() == values.sizes()) return std::nullopt;  // Several labels may hold.
      const std::vector<int64_t> axes = axes_that_fit(batch.labels, values);
      if (axes.size() == 1) return axes[0];
      if (axes.size() > 1)
        return follows_tokens(batch, values) ? std::optional(last) : std::nullopt;
    }
  }
  const auto is_its_head = [&](const Layer& layer) {
    return layer.usage.head != Head::kNo && layer.tensor().size(layer.axes()[0]) == values.size(-1);
  };
  // Images have their classes first, and sequences last, but only by custom.
  if (values.size(-1) > 1 && ((output.path.ends_with("logits") && values.dim() <= 3) ||
                              std::ranges::any_of(layers, is_its_head)))
    return last;
  for (const int64_t axis : {last, int64_t{1}}) {
    if (are_probabilities(values, axis)) return axis;
  }
  return std::nullopt;
}

int64_t required_class_axis(const Model& model, const Batch& batch, const Output& output) {
  if (const std::optional<int64_t> axis = known_class_axis(model, batch, output)) return *axis;
  const at::Tensor& values = output.values;
  // The measure itself says what is wrong with a single score.
  if (!could_be_scores(values) || (values.dim() == 2 && values.size(1) == 1)) return -1;
  const auto refuse = [&](std::string_view why) {
    fail(
        "it needs class scores, and {}; use sqnr, or name their axis with --class-axis or "
        "Model::set_class_axis",
        why);
  };
  if (has_regression_targets(batch)) refuse("the labels are floats, as a regressor's are");
  if (is_near_one(values.to(at::kDouble).square().sum(-1), values) &&
      values.min().item<double>() < 0)
    refuse("the output is unit vectors, as an embedder's is");
  const bool spans_vocabulary =
      follows_tokens(batch, values) && batch.inputs[0].max().item<int64_t>() < values.size(-1);
  if (values.dim() > 2 && !spans_vocabulary)
    refuse(fmt::format("nothing shows which axis of the output {} has them", values.sizes().vec()));
  return values.dim() - 1;
}

std::optional<int64_t> find_class_axis(const Model& model, const Batch& batch,
                                       std::span<const Layer> layers, bool is_required) {
  const ScopedFloat32 as_float32(model, batch.inputs);
  const Output output = selected_output(model, InferenceScope(model).run(batch.inputs));
  const std::optional<int64_t> known = known_class_axis(model, batch, output, layers);
  return known || !is_required ? known : required_class_axis(model, batch, output);
}

void clear_ruled_out(at::Tensor& original, at::Tensor& changed) {
  constexpr double kLargestFill = -9000;  // The usual ones are -1e4, -1e9 and the lowest float.
  if (!original.is_floating_point() || original.min().item<double>() > kLargestFill) return;
  const at::Tensor is_fill = original.le(kLargestFill) & original.eq(changed);
  if (is_fill.all().item<bool>()) return;
  original = original.masked_fill(is_fill, 0);
  changed = changed.masked_fill(is_fill, 0);
}

at::Tensor class_labels(const at::Tensor& labels, const at::Tensor& scores, int64_t axis) {
  if (!could_be_scores(scores)) return labels;
  if (labels.is_floating_point())
    return labels.sizes() == scores.sizes() ? labels.movedim(axis, -1) : labels;
  at::Tensor result = labels.to(at::kLong);
  if (result.dim() == scores.dim() && result.size(axis) == 1) result = result.squeeze(axis);
  if (result.dim() < 2) return result;
  constexpr int64_t kVoid = 255;
  const at::Tensor is_void =
      scores.size(axis) <= kVoid ? result.eq(kVoid) | result.eq(-1) : result.eq(-1);
  return result.masked_fill(is_void, kIgnoredLabel);
}

}  // namespace torchsmash
