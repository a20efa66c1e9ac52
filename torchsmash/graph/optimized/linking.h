#pragma once

#include "torchsmash/graph/optimized/dataflow.h"

namespace torchsmash {

/// Adds a `StaticLink` for each image that one fused node writes and fused convolutions read.
/// `flow` describes the graph before its fusion, where the nodes ran at `places`.
void link_static_layers(Graph& fused, const Dataflow& flow, const std::vector<size_t>& places);

}  // namespace torchsmash
