#pragma once

#include "torchsmash/graph/graph.h"

namespace torchsmash {

/// Returns a graph with the same inputs and outputs, in which fused nodes replace layers with their
/// epilogues, attention, layer norms and pooling. Outputs may get another memory layout.
/// `is_held` marks the inputs that are the model's own tensors.
Graph fuse_graph(const Graph& graph, const std::vector<bool>& is_held);

/// A fused node's `op` lists the ops that it replaces, as in "conv2d+batch_norm+relu".
bool is_fused(const Node& node);

/// The `op` of a node that lets several layers quantize their input once.
inline constexpr std::string_view kSharedInputOp = "shared_input";

/// The `op` of a node that lets a layer write the codes that statically quantized ones read.
inline constexpr std::string_view kStaticLinkOp = "static_link";

/// Whether the node is one of the ATen convolutions that can be fused.
bool is_convolution_op(const Node& node);

}  // namespace torchsmash
