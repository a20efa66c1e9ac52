#pragma once

#include <utility>

#include "torchsmash/data/data_module.h"

namespace torchsmash {

/// One batch of every `period`, and the others. A single batch serves as both.
std::pair<DataModule, DataModule> hold_out(const DataModule& data, int64_t period = 4);

/// `count` evenly spread batches, which must be at most half of them, and the others.
std::pair<DataModule, DataModule> hold_out_few(const DataModule& data, int64_t count);

/// The batches of `data` whose first input is none of those in `held_out`. It reads them all.
DataModule without(const DataModule& data, const DataModule& held_out);

/// How much of a text `smash` holds out to check its result.
inline constexpr int64_t kCheckedTokens = 1024;

}  // namespace torchsmash
