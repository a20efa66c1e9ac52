#pragma once

#include "torchsmash/model/layers.h"

namespace torchsmash {

/// Finds the layers of a module tree, by observing its calls and from the types of its modules.
std::vector<Layer> find_module_layers(const Model& model, const DataModule& data);

}  // namespace torchsmash
