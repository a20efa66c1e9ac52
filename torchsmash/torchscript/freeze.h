#pragma once

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Inlines the attributes, folds batch norms, drops dropout and keeps images channels-last.
/// `copy` is from `copy_structure`, and its tensors stay as they are.
jit::Module freeze_graphs(const jit::Module& copy);

}  // namespace torchsmash
