#pragma once

#include "torchsmash/model/layers.h"
#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

std::vector<ModuleTensor> script_tensors(const jit::Module& root);

/// Finds the layers of a TorchScript module from its graphs alone. Its constants must have been
/// lifted.
std::vector<Layer> find_script_layers(const jit::Module& module);

}  // namespace torchsmash
