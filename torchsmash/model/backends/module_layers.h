#pragma once

#include "torchsmash/model/layers.h"

namespace torchsmash {

/// The layers of a module tree, from watching its calls and from the types of its modules.
std::vector<Layer> find_module_layers(const Model& model, const DataModule& data);

}  // namespace torchsmash
