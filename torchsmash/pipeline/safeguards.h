#pragma once

#include <vector>

#include "torchsmash/algorithms/common/weight_rows.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

inline constexpr const char* kEvenedOut = "columns of very different sizes are evened out";

/// A layer of a calibrated CNN that gets fewer patches keeps dynamic activations.
inline constexpr int64_t kMinStaticPatches = 512;

inline bool is_depthwise_layer(const Usage& usage, const WeightRows& weight) {
  return usage.may_be_grouped() && weight.channels() == 1;
}

/// Data whose values are all equal, such as a placeholder of zeros, says nothing about ranges.
enum class DataKind { kNone, kConstant, kVaried };

/// Gives the layers the safeguards that their weights and the graph call for. Without calibration,
/// nothing else shows where int8 activations are unsafe.
void add_safeguards(std::vector<Layer>& layers, const std::vector<WeightRows>& weights,
                    DataKind data);

}  // namespace torchsmash
