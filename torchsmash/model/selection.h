#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "torchsmash/base/target_modules.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// For each of `layers`, whether `targets` chooses it.
std::vector<bool> select(const std::vector<Layer>& layers, const TargetModules& targets);

/// An object with `include` and `exclude`, each a glob or a list of them. Null chooses all.
TargetModules parse_targets(const nlohmann::json& value);

/// Without empty lists.
nlohmann::json targets_json(const TargetModules& targets);

}  // namespace torchsmash
