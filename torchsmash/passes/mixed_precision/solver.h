#pragma once

#include <optional>

#include "torchsmash/passes/mixed_precision/problem.h"

namespace torchsmash {

/// The choice with the least loss that fits, from an integer program. Nothing if none fits.
///
/// Up to 32 layers with a choice it is exact, and beyond within 0.05%, or the best that a minute
/// finds. No change of one layer that lowers the loss would fit.
std::optional<Choice> solve(const Problem& problem, const Limits& limits);

/// Throws as `Problem::check_reachable` does, also for the total and for limits that exclude each
/// other.
void check_solvable(Problem problem, const Limits& limits);

/// The changes of one layer that lower the loss and fit, the best first.
std::vector<Choice> upgrades(const Problem& problem, const Limits& limits, const Choice& choice);

}  // namespace torchsmash
