#pragma once

// Whether an output holds class scores, and along which axis.

#include <optional>
#include <span>

#include "torchsmash/data/batch.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

/// One tensor of what a model returned for a batch.
struct Output {
  at::Tensor values;
  std::string path = {};    ///< The syntax is that of `Model::select_output`.
  bool is_selected = true;  ///< Labels and `Model::class_axis` apply only to that output.
};

/// Whether the values are probabilities or log-probabilities along `axis`.
bool are_probabilities(const at::Tensor& values, int64_t axis);

/// The output that `Model::selected_output` names.
Output selected_output(const Model& model, const c10::IValue& returned);

/// Returns the class axis, if `output` is known to be logits or probabilities. The evidence is the
/// model's `class_axis`, the labels, the output's name or values, or an LM head among `layers`.
std::optional<int64_t> known_class_axis(const Model& model, const Batch& batch,
                                        const Output& output, std::span<const Layer> layers = {});

/// Returns the class axis for a requested metric that needs class scores. Throws if the output is
/// something else, or if more than one axis could be theirs.
int64_t required_class_axis(const Model& model, const Batch& batch, const Output& output);

/// Runs the model, and returns the known class axis of its selected output, or with `is_required`
/// the required one.
std::optional<int64_t> find_class_axis(const Model& model, const Batch& batch,
                                       std::span<const Layer> layers, bool is_required = false);

/// A model may mask classes with minus infinity or a huge negative logit. Those carry no signal, so
/// this zeroes them where both tensors, which have the same shape, agree.
void clear_ruled_out(at::Tensor& original, at::Tensor& changed);

/// Returns integer `labels` without a class axis of size one. With many labels per sample, as in
/// segmentation, 255 and -1 become `kIgnoredLabel` where they cannot be classes.
at::Tensor class_labels(const at::Tensor& labels, const at::Tensor& scores, int64_t axis);

}  // namespace torchsmash
