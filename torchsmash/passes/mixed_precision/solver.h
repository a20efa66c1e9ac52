#pragma once

#include <optional>

#include "torchsmash/passes/mixed_precision/problem.h"

namespace torchsmash {

/// Solves an integer program for the choice with the least loss that fits. Returns nothing if none
/// fits.
///
/// The result is optimal if at most 32 layers have a choice. Beyond that it is within 0.05%, or the
/// best found in a minute. No change of a single layer that lowers the loss would fit.
std::optional<Choice> solve(const Problem& problem, const Limits& limits);

/// Throws as `Problem::check_reachable` does, also for the total and for limits that exclude each
/// other.
void check_solvable(Problem problem, const Limits& limits);

/// Returns the single-layer changes that lower the loss and fit, the best first.
std::vector<Choice> upgrades(const Problem& problem, const Limits& limits, const Choice& choice);

}  // namespace torchsmash
