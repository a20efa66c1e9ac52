#pragma once

#include "torchsmash/graph/graph.h"

namespace torchsmash {

/// The argument that `fold_padding` adds to a convolution. It is a list as `constant_pad_nd` takes.
inline constexpr std::string_view kMarginsArgument = "margins";

/// Moves each padding with zeros into the convolution that alone reads it. Models from TensorFlow
/// pad so, as their "same" padding may be uneven. `is_held` marks the model's own tensors.
Graph fold_padding(const Graph& graph, const std::vector<bool>& is_held);

}  // namespace torchsmash
