#pragma once

#include "torchsmash/graph/graph.h"

namespace torchsmash {

/// Says where a graph's results would change if a value had another memory layout, or were read
/// later, or if an in-place op wrote to new memory.
class Dataflow {
 public:
  /// `is_held` marks the inputs that are the model's own tensors.
  Dataflow(const Graph& graph, const std::vector<bool>& is_held);

  /// Whether the value depends on nothing that the caller passes.
  bool is_constant(ValueId value) const { return is_constant_[value]; }

  /// Whether some op depends on the value's strides, or on which tensors share its memory.
  bool needs_layout(ValueId value) const { return needs_layout_[value]; }

  /// Whether nothing writes to the value's memory, and no output or unknown op may refer to it.
  bool is_private(ValueId value) const {
    return writes_[roots_[value]].empty() && !may_escape_[roots_[value]];
  }

  int64_t readers(ValueId value) const { return readers_[value]; }

  /// Returns the only node that reads the value, if it is read once and is no output.
  std::optional<size_t> only_reader(ValueId value) const;

  std::optional<size_t> first_reader(ValueId value) const { return first_reader_[value]; }

  /// Whether the node writes nothing, or only to memory that is next read through its own result.
  bool is_functional(size_t node) const { return !is_visible_write_[node]; }

  /// Whether no node strictly between `first` and `last` may change the value.
  bool is_stable(ValueId value, size_t first, size_t last) const;

 private:
  void find_writes(const Graph& graph);
  void find_layout_needs(const Graph& graph);

  std::vector<ValueId> roots_;
  std::vector<int64_t> readers_;
  std::vector<std::optional<size_t>> first_reader_;
  std::vector<size_t> last_reader_;  ///< For an output it is the number of nodes.
  size_t nodes_;
  std::vector<bool> is_constant_;
  std::vector<bool> needs_layout_;
  std::vector<bool> may_escape_;  ///< For each root.
  std::vector<bool> is_visible_write_;
  std::vector<size_t> visible_writes_;       ///< Nodes, in ascending order.
  std::vector<std::vector<size_t>> writes_;  ///< For each root, the nodes that write to it.
};

/// Whether the node is an ATen op. `Node::op` alone could also name a custom one.
bool is_aten(const Node& node);

/// Whether `name` is among the `names`, which have blanks between them.
bool is_among(std::string_view name, std::string_view names);

}  // namespace torchsmash
