#pragma once

#include <string_view>
#include <vector>

#include "torchsmash/algorithms/common/algorithm.h"

namespace torchsmash {

inline constexpr const char* kTargetsKey = "target_modules";

/// Returns every algorithm, with the per-weight ones in the order in which they run.
std::vector<const Algorithm*> algorithm_table();

/// Puts an algorithm after the others of its stage. Throws if its name is taken.
void add_to_table(Algorithm algorithm);

const Algorithm& find_algorithm(std::string_view name);

/// Validates and normalizes the options that a user gave.
nlohmann::json parse_options(const Algorithm& algorithm, const nlohmann::json& given);

/// Completes parsed options with those that they imply and the defaults of all others.
nlohmann::json complete_options(const Algorithm& algorithm, nlohmann::json options);

}  // namespace torchsmash
