// The reference executor. It runs a graph op by op through the dispatcher, on the model's own
// tensors, so virtual weights, observers and autograd work as they do in a C++ module.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchsmash/graph/graph.h"

namespace torchsmash {

/// Returns a node, as yet without operands, that calls `op`.
Node dispatcher_node(const c10::OperatorHandle& op);

/// Converts a number to a tensor, float, int or bool, as Python's bindings would for that type.
c10::IValue convert_number(const c10::IValue& number, const c10::Type& type);

/// Sets `Node::last_uses`, so that a call frees each value as soon as it can. Call it after any
/// change to the graph.
void plan_lifetimes(Graph& graph);

/// Returns a node, as yet without an operation, whose body is these `nodes` of `graph`. Its
/// operands are the values that they read from outside, in the order of their first uses.
Node enclosing_node(const Graph& graph, std::vector<Node> nodes, c10::ArrayRef<ValueId> results);

/// The values of one call of a graph.
class Frame {
 public:
  Frame(const Graph& graph, c10::Stack inputs);

  c10::IValue read(const Operand& operand) const;
  const c10::IValue& operator[](ValueId id) const { return values_[id]; }
  void assign(ValueId id, c10::IValue value);

  /// Runs the remaining nodes, and returns the graph's outputs.
  c10::Stack run_from(size_t first_node);

 private:
  void assign(const Node& node, c10::ArrayRef<Operand> results, c10::Stack& stack);
  void release(c10::ArrayRef<ValueId> ids);

  const Graph& graph_;
  std::vector<c10::IValue> values_;
};

/// Returns the graph's outputs. Any number of threads may run one graph.
c10::Stack run_graph(const Graph& graph, c10::Stack inputs);

}  // namespace torchsmash
