#pragma once

#include <utility>

#include "torchsmash/data/data_module.h"

namespace torchsmash {

/// Splits off one batch of every `period`, and returns those and the rest. A single batch serves as
/// both.
std::pair<DataModule, DataModule> hold_out(const DataModule& data, int64_t period = 4);

/// Splits off `count` evenly spaced batches, which must be at most half of all, and returns those
/// and the rest.
std::pair<DataModule, DataModule> hold_out_few(const DataModule& data, int64_t count);

/// Returns the batches of `data` whose first input does not occur in `held_out`. It reads every
/// batch.
DataModule without(const DataModule& data, const DataModule& held_out);

/// The number of tokens that `smash` holds out to check its result.
inline constexpr int64_t kCheckedTokens = 1024;

}  // namespace torchsmash
