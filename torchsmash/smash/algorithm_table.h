#pragma once

#include <string_view>
#include <vector>

#include "torchsmash/algorithms/algorithm.h"

namespace torchsmash {

/// Every algorithm, in the order in which `smash` runs them.
const std::vector<Algorithm>& algorithm_table();

const Algorithm& find_algorithm(std::string_view name);

/// The options that a user gave, checked and in their plain form.
nlohmann::json parse_options(const Algorithm& algorithm, const nlohmann::json& given);

/// Parsed options, with what they imply and the defaults of all others.
nlohmann::json complete_options(const Algorithm& algorithm, nlohmann::json options);

}  // namespace torchsmash
