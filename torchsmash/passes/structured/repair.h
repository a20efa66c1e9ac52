#pragma once

#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// Fits each layer, in the model's order, to give the original's outputs from the input channels
/// that `kept` flags; that is undefined for a layer which loses none. Returns their new values, in
/// the old shapes.
std::vector<at::Tensor> repair_layers(const Model& model, const std::vector<Layer>& layers,
                                      const std::vector<at::Tensor>& kept, const DataModule& data,
                                      std::vector<std::string>& warnings,
                                      const ProgressCallback& progress);

}  // namespace torchsmash
