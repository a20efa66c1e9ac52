// The optimized executor. It is derived from a graph's structure alone, and is never saved.
#pragma once

#include <map>

#include "torchsmash/graph/graph.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {

/// How many fused nodes there are of each kind, as in {"conv2d+batch_norm+relu", 9}.
using FusedOps = std::map<std::string, int64_t>;

class OptimizedGraph {
 public:
  /// `is_held` marks the inputs that are the model's own tensors.
  OptimizedGraph(const Graph& graph, const std::vector<bool>& is_held);

  /// Whether this thread's mode allows fused kernels, which autocast and the tracer would miss.
  static bool is_allowed();

  /// Whether a call suits this executor: some input is a packed weight on the CPU, and no
  /// gradient is wanted.
  static bool suits(c10::ArrayRef<c10::IValue> inputs);

  /// Returns the graph's outputs, of which tensors may have any memory layout. Any number of
  /// threads may run one graph.
  c10::Stack run(c10::Stack inputs) const;

  FusedOps fused_ops() const;

 private:
  Graph graph_;
  Workspace workspace_;
};

/// Returns the tensor in the given format, with a copy only if it has another.
at::Tensor in_format(const at::Tensor& tensor, at::MemoryFormat format);

}  // namespace torchsmash
