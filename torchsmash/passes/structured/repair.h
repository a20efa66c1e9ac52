#pragma once

#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// Refits each layer by least squares, in the model's order, to give the original's outputs from
/// the input channels that `kept` marks. `kept` is undefined for a layer that loses none. Returns
/// the new values, in the old shapes.
std::vector<at::Tensor> repair_layers(const Model& model, const std::vector<Layer>& layers,
                                      const std::vector<at::Tensor>& kept, const DataModule& data,
                                      std::vector<std::string>& warnings,
                                      const ProgressCallback& progress);

}  // namespace torchsmash
