#pragma once

#include "torchsmash/config/plan.h"

namespace torchsmash {

/// Without what is at its default. The keys are those of the algorithms' options.
nlohmann::json choice_json(const LayerChoice& choice);
LayerChoice parse_choice(const nlohmann::json& json);

inline bool is_pruned(const LayerChoice& choice) {
  return choice.sparsity > 0 || choice.pattern != NmPattern{};
}

}  // namespace torchsmash
