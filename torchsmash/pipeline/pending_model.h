#pragma once

#include <vector>

#include "torchsmash/config/report.h"
#include "torchsmash/model/replacements.h"

namespace torchsmash {

/// New weights that are not yet committed to their model, with a report on each.
struct PendingModel : Replacements {
  /// Starts from the model as it is. Weights that are packed already keep their saved records.
  PendingModel(const Model& model, std::vector<Layer> found);

  /// Whether an algorithm can still take the weight.
  bool is_open(size_t index) const;

  SmashReport report;
};

/// Throws if a parameter is damaged, or if it is to be compressed and cannot be.
void check_layer(const Layer& layer, bool is_compressed);

/// Sets the format, the sizes and the zeros of a tensor that is not packed, as `model` would save
/// it.
void describe_tensor(const Model& model, const at::Tensor& tensor, WeightReport& weight);

/// Corrects the kernel and the memory in the report of a weight that is on a GPU, where the model's
/// tensor has the given `type`.
void describe_device(const PackedWeight& packed, at::ScalarType type, WeightReport& weight);

}  // namespace torchsmash
