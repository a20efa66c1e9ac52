#pragma once

#include "torchsmash/graph/weight_uses.h"
#include "torchsmash/pt2/archive.h"

namespace torchsmash::pt2 {

/// Analyzes how the archive's programs use each of their tensors.
ModuleUses find_uses(const Archive& archive);

}  // namespace torchsmash::pt2
