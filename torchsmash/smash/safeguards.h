#pragma once

#include <vector>

#include "torchsmash/algorithms/weight_rows.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

inline constexpr const char* kEvenedOut = "columns of very different sizes are evened out";

/// Gives the layers the safeguards that their weights and the graph call for. Without calibration,
/// nothing else shows where int8 activations are unsafe.
void add_safeguards(std::vector<Layer>& layers, const std::vector<WeightRows>& weights,
                    bool calibrates);

/// A module tree has no graph to read, but usually registers its first layer first.
void mark_first_layer(std::vector<Layer>& layers);

}  // namespace torchsmash
