#pragma once

#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Merges neighbouring groups of a weight that `reads_codes` into block-diagonal ones that
/// `suits_cpu_kernels`, and lowers `groups` to match. Multiplying the zeros costs less than leaving
/// most lanes idle. Returns null if the weight is sparse, or the groups do not divide so.
std::shared_ptr<const PackedWeight> with_merged_groups(const PackedWeight& packed, int64_t& groups);

}  // namespace torchsmash
