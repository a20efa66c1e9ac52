#pragma once

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Turns each tensor [experts, rows, columns] that is multiplied into a list of matrices, and the
/// products with it into one for each, which kernels and calibration take like any linear layer.
/// `root` must be a copy whose constants were lifted.
void split_stacks(const jit::Module& root);

}  // namespace torchsmash
