#pragma once

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// `weight_norm`, `spectral_norm` and `torch.nn.utils.prune` compute a weight in every call, from
/// tensors that no layer reads. This computes each once, stores it in the place of the tensor of
/// its own shape, and empties a mask that nothing reads any more. `root` must be a copy.
void fold_parametrizations(const jit::Module& root);

}  // namespace torchsmash
