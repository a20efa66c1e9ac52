#pragma once

#include <vector>

#include "torchsmash/config/config.h"
#include "torchsmash/passes/mixed_precision/export_target.h"
#include "torchsmash/passes/mixed_precision/request.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// The search space: each layer may take any of the formats, with any of the activation bits.
class Candidates {
 public:
  /// `blank` must outlive this.
  Candidates(const PendingModel& blank, const SmashConfig& config, const Request& request);

  /// The weight formats by ascending bits. None has activation bits.
  const std::vector<LayerChoice>& formats() const { return formats_; }
  const std::vector<int>& activation_bits() const { return activation_bits_; }

  /// Returns the layer whose format this one must have, which is usually itself.
  size_t leader_of(size_t layer) const;

  /// Removes from `choice` what the layer may not have, such as pruning or activation bits.
  LayerChoice nearest_allowed(size_t layer, LayerChoice choice) const;

  /// Returns a plan with the nearest allowed choice for each layer that is searched.
  Plan uniform(const LayerChoice& choice) const;

 private:
  struct LayerRules {
    std::string name;
    bool is_searched = false;
    bool may_be_pruned = false;
    bool may_quantize_inputs = false;
  };

  const PendingModel& blank_;
  const ExportTarget* target_;
  std::vector<LayerRules> layers_;
  std::vector<LayerChoice> formats_;
  std::vector<int> activation_bits_;
};

/// Returns a config that needs no data, but whose weights have the same sizes and about the same
/// errors.
SmashConfig without_calibration(const SmashConfig& config);

}  // namespace torchsmash
