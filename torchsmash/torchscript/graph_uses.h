// What a TorchScript module does with each of its tensors, read from its graphs alone.
#pragma once

#include "torchsmash/graph/weight_uses.h"
#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Analyzes how each tensor is used. Tensor constants are not seen, so lift them first.
ModuleUses find_uses(const jit::Module& root);

}  // namespace torchsmash
