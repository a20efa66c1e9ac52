#pragma once

#include "torchsmash/graph/graph.h"

namespace torchsmash {

inline constexpr std::string_view kConstantsOp = "constants";

/// Replaces each connected group of nodes that read only the model's own tensors by one node, which
/// keeps its results for as long as those tensors keep their values. `is_held` marks them among the
/// inputs.
Graph fold_constant_nodes(const Graph& graph, const std::vector<bool>& is_held);

}  // namespace torchsmash
