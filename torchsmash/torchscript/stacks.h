#pragma once

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Turns each tensor [experts, rows, columns] that is multiplied into a list of matrices, and each
/// batched matmul with it into one matmul per expert, which kernels and calibration treat like any
/// linear layer. `root` must be a copy whose constants were lifted.
void split_stacks(const jit::Module& root);

}  // namespace torchsmash
