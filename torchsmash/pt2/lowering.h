#pragma once

#include "torchsmash/graph/graph.h"
#include "torchsmash/pt2/schema.h"

namespace torchsmash::pt2 {

/// Resolves each op of a serialized graph, and refuses by name what cannot or must not run. Inputs,
/// nodes and subgraphs keep their places. Wherever the graph names a device, it gets `device`.
Graph lower_graph(const json& graph, c10::Device device);

/// Converts a serialized literal that is none, a bool, a number or a string.
c10::IValue literal_of(const json& argument);

}  // namespace torchsmash::pt2
