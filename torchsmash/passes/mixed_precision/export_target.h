// What `mixed_precision:for=TARGET` lets the search choose.
#pragma once

#include <string>
#include <vector>

#include "torchsmash/config/config.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

struct ExportTarget {
  std::string name;
  /// The values that it holds for each of the search's lists, by the option's name.
  nlohmann::json lists;
  bool packs_embeddings = true;
  bool fuses_projections = false;

  /// Throws if an algorithm or a list in the config gives weights that the target cannot hold.
  void check(const SmashConfig& config) const;

  /// Returns the nearest format that it holds for this layer.
  LayerChoice nearest_for(const Layer& layer, LayerChoice choice) const;

  /// Returns the name of the layer whose format this one must have, which may be its own.
  std::string leader_of(const std::string& layer) const;
};

/// Returns null if the options of `mixed_precision` name none.
const ExportTarget* export_target_of(const nlohmann::json& options);

}  // namespace torchsmash
