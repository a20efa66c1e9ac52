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
  std::string path = {};    ///< As for `Model::select_output`.
  bool is_selected = true;  ///< The labels and `Model::class_axis` speak of that one alone.
};

/// The output that `Model::selected_output` names.
Output selected_output(const Model& model, const c10::IValue& returned);

/// The axis of its classes, if `output` is known to be logits or probabilities: by the model's
/// `class_axis`, the labels, its name, its values, or a language model's head among `layers`.
std::optional<int64_t> known_class_axis(const Model& model, const Batch& batch,
                                        const Output& output, std::span<const Layer> layers = {});

/// The axis for a measure that was asked for, and needs class scores. Throws if the output is
/// something else, or if more than one axis could be theirs.
int64_t required_class_axis(const Model& model, const Batch& batch, const Output& output);

/// Either of the two for the selected output, which this runs the model for.
std::optional<int64_t> find_class_axis(const Model& model, const Batch& batch,
                                       std::span<const Layer> layers, bool is_required = false);

/// A model may rule classes out with minus infinity, or with a huge negative number. That is no
/// signal, so this zeroes it where both tensors, of one shape, have it.
void clear_ruled_out(at::Tensor& original, at::Tensor& changed);

/// Integer `labels` without an axis of size one in the classes' place. If there are labels for
/// many positions of a sample, 255 and -1 become `kIgnoredLabel` where they cannot be classes.
at::Tensor class_labels(const at::Tensor& labels, const at::Tensor& scores, int64_t axis);

}  // namespace torchsmash
