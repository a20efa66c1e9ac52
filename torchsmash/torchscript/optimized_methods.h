#pragma once

#include "torchsmash/graph/optimized/optimized_graph.h"
#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Makes the methods of `root` and its submodules run on the optimized executor, in the calls that
/// suit it. They keep their names and graphs, so the module is saved and cloned as before.
void optimize_methods(const jit::Module& root);

/// Returns what the optimized executor fuses in a method, or nothing if its calls do not use it.
FusedOps fused_ops_of(const jit::Method& method);

}  // namespace torchsmash
