// What `mixed_precision:for=TARGET` lets the search choose.
#pragma once

#include <string>
#include <vector>

#include "torchsmash/config/config.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

struct ExportTarget {
  std::string name;
  /// The values that it holds for each of the search's lists, by the option's name.
  nlohmann::json lists;
  bool packs_embeddings = true;
  bool packs_transposed_layers = true;  ///< Such as GPT-2's Conv1D.
  bool fuses_projections = false;

  /// Throws if an algorithm, a list or the plan in the config gives weights that the target cannot
  /// hold.
  void check(const SmashConfig& config) const;

  /// Throws if the model cannot be exported, whatever is chosen for the layers of `blank`.
  void check(const Model& model, const PendingModel& blank) const;

  /// Returns the nearest format that it holds for this layer.
  LayerChoice nearest_for(const Layer& layer, LayerChoice choice) const;

  /// Returns the name of the layer whose format this one must have, which may be its own.
  std::string leader_of(const std::string& layer) const;
};

/// Returns null if the options of `mixed_precision` name none.
const ExportTarget* export_target_of(const nlohmann::json& options);

}  // namespace torchsmash
