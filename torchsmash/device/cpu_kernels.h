#pragma once

#include "kernels/cpu/kernel_set.h"

namespace torchsmash {

/// The fastest kernels that this CPU runs, or those that `TORCHSMASH_ISA` names.
const kernels::KernelSet& active_kernels();

}  // namespace torchsmash
