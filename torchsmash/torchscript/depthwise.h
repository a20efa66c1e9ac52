#pragma once

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Makes each depthwise convolution take its number of groups from its weight, and not from a
/// constant, so that it can lose channels. `root` must be a copy whose constants were lifted.
void free_depthwise_widths(const jit::Module& root);

}  // namespace torchsmash
