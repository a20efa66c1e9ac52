#pragma once

#include <vector>

#include "torchsmash/config/config.h"
#include "torchsmash/passes/mixed_precision/request.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// What the layers may choose from: any of the formats, with any of the activation bits.
class Candidates {
 public:
  Candidates(const PendingModel& blank, const SmashConfig& config, const Request& request);

  /// With no activation bits, and with the fewest bits first.
  const std::vector<LayerChoice>& formats() const { return formats_; }
  const std::vector<int>& activation_bits() const { return activation_bits_; }

  /// Without the pruning or the activation bits, if the layer may not have them.
  LayerChoice nearest_allowed(size_t layer, LayerChoice choice) const;

  /// The nearest allowed choice for each layer that is searched.
  Plan uniform(const LayerChoice& choice) const;

 private:
  struct Rights {
    std::string name;
    bool is_searched = false;
    bool may_be_pruned = false;
    bool may_quantize_inputs = false;
  };

  std::vector<Rights> layers_;
  std::vector<LayerChoice> formats_;
  std::vector<int> activation_bits_;
};

/// A config whose weights have the same sizes and about the same errors, but that needs no data.
SmashConfig without_calibration(const SmashConfig& config);

}  // namespace torchsmash
