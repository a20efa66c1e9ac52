#pragma once

#include <nlohmann/json.hpp>

#include <vector>

#include "torchsmash/base/target_modules.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// For each of `layers`, whether `targets` chooses it.
std::vector<bool> select(const std::vector<Layer>& layers, const TargetModules& targets);

/// Parses an object with `include` and `exclude`, each a glob or a list of globs. Null selects
/// everything.
TargetModules parse_targets(const nlohmann::json& value);

/// Converts `targets` to JSON, and omits empty lists.
nlohmann::json targets_json(const TargetModules& targets);

}  // namespace torchsmash
