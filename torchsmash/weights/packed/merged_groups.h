#pragma once

#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Merges neighbouring groups of a weight that `reads_codes` into block-diagonal ones of at
/// least 16 outputs, and lowers `groups` to match. Multiplying the zeros costs less than leaving
/// most lanes idle. Returns null if they are that wide already or do not divide so, and for a
/// depthwise or sparse weight.
std::shared_ptr<const PackedWeight> with_merged_groups(const PackedWeight& packed, int64_t& groups);

}  // namespace torchsmash
