#pragma once

#include "torchsmash/config/plan.h"

namespace torchsmash {

/// Omits the fields that have their default. The keys are those of the algorithms' options.
nlohmann::json choice_json(const LayerChoice& choice);
LayerChoice parse_choice(const nlohmann::json& json);

}  // namespace torchsmash
