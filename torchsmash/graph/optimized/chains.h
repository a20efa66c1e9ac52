// Decides which nodes of a graph are fused. Nodes are named by their indices.
#pragma once

#include <map>

#include "torchsmash/graph/optimized/dataflow.h"
#include "torchsmash/graph/optimized/fused_kernels.h"

namespace torchsmash {

/// A layer or another op with a kernel, and the nodes that follow it. It runs in the place of the
/// last one.
using Chain = std::vector<size_t>;

struct Chains {
  std::vector<bool> is_taken;           ///< Whether each node is in a chain.
  std::map<size_t, Chain> chains = {};  ///< By their last nodes.
  /// For the end of each chain in a block, the ends of all its chains if it is the last, or else
  /// none.
  std::map<size_t, std::vector<size_t>> blocks = {};
};

Chains find_chains(const Graph& graph, const Dataflow& flow);

/// Returns the kernel that could run a chain that starts with the node, or null.
FusedKernel kernel_of(const Node& node);

inline bool is_layer(const Node& node) {
  return kernel_of(node) == run_linear || kernel_of(node) == run_convolution;
}

/// Returns the node's result, if it is free to have any layout and nothing reads any others.
std::optional<ValueId> free_result(const Graph& graph, const Dataflow& flow, size_t index);

}  // namespace torchsmash
