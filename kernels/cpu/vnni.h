#pragma once

#include <optional>

#include "kernels/cpu/kernel_set.h"

namespace torchsmash::kernels {

/// Returns the kernels of a Highway target with integer matmuls that use VNNI, if this CPU has VNNI
/// for that target's vectors and the target itself goes without.
std::optional<KernelSet> with_vnni(int64_t target, KernelSet set);

}  // namespace torchsmash::kernels
