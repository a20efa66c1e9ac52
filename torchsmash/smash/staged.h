#pragma once

#include <memory>
#include <vector>

#include "torchsmash/model/layers.h"
#include "torchsmash/smash/report.h"
#include "torchsmash/weights/packed_weight.h"

namespace torchsmash {

/// New weights for a module, before anything is done to it. The vectors run in parallel.
struct Staged {
  /// Starts from the model as it is. Weights that are packed already keep their earlier plan.
  Staged(const Model& model, std::vector<Layer> found);

  /// Whether an algorithm can still take the weight.
  bool is_open(size_t index) const;

  /// Puts the packed weights into the module. Nothing in this can be refused.
  void commit() const;

  std::vector<Layer> layers;
  std::vector<std::shared_ptr<const PackedWeight>> packed;  ///< Null for those that stay.
  SmashReport report;
};

/// Throws if a parameter is damaged, or if it is to be compressed and cannot be.
void check_layer(const Layer& layer, bool is_compressed);

/// Corrects the kernel and the memory in the report of a weight that is on a GPU.
void describe_device(const PackedWeight& packed, WeightReport& weight);

}  // namespace torchsmash
