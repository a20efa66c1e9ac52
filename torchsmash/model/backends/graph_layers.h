#pragma once

#include "torchsmash/graph/weight_uses.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// Classifies a model's tensors by what its graphs do with them. Those in `pinned` cannot be
/// replaced in a file.
std::vector<Layer> layers_from_uses(std::vector<ModuleTensor> tensors, const ModuleUses& uses,
                                    const std::set<const c10::TensorImpl*>& pinned = {});

}  // namespace torchsmash
