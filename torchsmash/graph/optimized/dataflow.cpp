#include "torchsmash/graph/optimized/dataflow.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <ranges>

namespace torchsmash {
namespace {

/// Whether the node's results may share memory with its operands in ways that no schema declares.
bool hides_aliases(const Node& node) {
  const auto is_generic = [](const c10::Argument& one) { return one.type()->hasFreeVariables(); };
  return !is_aten(node) || std::ranges::any_of(node.schema->arguments(), is_generic) ||
         is_among(node.op,
                  "einsum broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d unsafe_split "
                  "unsafe_split_with_sizes unsafe_chunk sum_to_size cartesian_prod to_dense "
                  "dequantize conj_physical set_ data");
}

bool reads_strides(const Node& node) {
  if (node.schema == nullptr) return !node.bodies.empty();
  if (!is_aten(node)) return !node.schema->name().starts_with("prim::");
  // A private op may count on the layout that the public one gives it.
  if (node.op.starts_with('_') && !node.op.starts_with("__")) {
    return !node.op.starts_with("_upsample_") &&
           !is_among(node.op,
                     "_adaptive_avg_pool2d _convolution _convolution_mode _log_softmax "
                     "_native_batch_norm_legit_no_training "
                     "_safe_softmax _shape_as_tensor _softmax _to_copy _unsafe_index _unsafe_view");
  }
  return node.op.starts_with("as_strided") || node.op.starts_with("resize_") ||
         (node.op.starts_with("view") && node.schema->overload_name() == "dtype") ||
         is_among(node.op,
                  "stride sym_stride storage_offset sym_storage_offset is_contiguous "
                  "sym_is_contiguous view_as_complex view_as_complex_copy view_copy set_ "
                  "native_group_norm");
}

/// Whether the layout of the node's results is the same for operands of any layout.
bool resets_layout(const Node& node) {
  return is_aten(node) &&
         is_among(node.op,
                  "linear addmm mm layer_norm native_layer_norm size sym_size dim numel sym_numel");
}

}  // namespace

bool is_aten(const Node& node) {
  return node.schema != nullptr && node.schema->name().starts_with("aten::");
}

bool is_among(std::string_view name, std::string_view names) {
  return names.find(name) != std::string_view::npos &&
         std::ranges::count(c10::split(names, ' '), name) > 0;
}

Dataflow::Dataflow(const Graph& graph, const std::vector<bool>& is_held)
    : roots_(alias_roots(graph)),
      readers_(count_readers(graph)),
      first_reader_(graph.names.size()),
      last_reader_(graph.names.size()),
      nodes_(graph.nodes.size()),
      is_constant_(graph.names.size()),
      needs_layout_(graph.names.size()),
      may_escape_(graph.names.size()),
      is_visible_write_(nodes_),
      writes_(graph.names.size()) {
  for (size_t i = 0; i < graph.inputs.size(); ++i) is_constant_[graph.inputs[i]] = is_held[i];
  for (size_t i = 0; i < nodes_; ++i) {
    bool is_constant = true;
    for (const ValueId value : values_in(graph.nodes[i].operands)) {
      if (!first_reader_[value]) first_reader_[value] = i;
      last_reader_[value] = i;
      is_constant = is_constant && is_constant_[value];
    }
    for (const ValueId value : values_in(graph.nodes[i].results)) is_constant_[value] = is_constant;
  }
  for (const ValueId value : values_in(graph.outputs)) {
    last_reader_[value] = nodes_;
    may_escape_[roots_[value]] = true;
  }
  find_writes(graph);
  find_layout_needs(graph);
}

void Dataflow::find_writes(const Graph& graph) {
  // Memory is exposed if it belongs to the caller or the model, or once it may have unknown
  // aliases.
  std::vector<bool> is_exposed(roots_.size());
  for (const ValueId value : graph.inputs) is_exposed[value] = true;
  // For each root, the last reader of the aliases that are assigned so far.
  std::vector<size_t> read_until(roots_.size());
  for (size_t i = 0; i < nodes_; ++i) {
    const Node& node = graph.nodes[i];
    for (const std::vector<Operand>* operands : {&node.operands, &node.results}) {
      if (!hides_aliases(node)) break;
      for (const ValueId value : values_in(*operands))
        is_exposed[roots_[value]] = may_escape_[roots_[value]] = true;
    }
    for (const ValueId value : values_written_by(node)) {
      const ValueId root = roots_[value];
      writes_[root].push_back(i);
      // Another operand with the same root may overlap the written one under one layout only.
      const auto is_other_alias = [&](ValueId one) { return one != value && roots_[one] == root; };
      if (!is_exposed[root] && read_until[root] <= i &&
          std::ranges::none_of(values_in(node.operands), is_other_alias))
        continue;
      is_visible_write_[i] = true;
      visible_writes_.push_back(i);
      needs_layout_[root] = true;
    }
    for (const ValueId value : values_in(node.results))
      read_until[roots_[value]] = std::max(read_until[roots_[value]], last_reader_[value]);
  }
  for (ValueId value = 0; value < roots_.size(); ++value)
    needs_layout_[value] = needs_layout_[roots_[value]];
}

void Dataflow::find_layout_needs(const Graph& graph) {
  for (const Node& node : graph.nodes | std::views::reverse) {
    const bool passes_need =
        !resets_layout(node) &&
        std::ranges::any_of(values_in(node.results), [&](ValueId id) { return needs_layout(id); });
    if (!passes_need && !reads_strides(node)) continue;
    // An op that writes to its first operand takes the layout of that alone.
    const bool is_in_place = is_aten(node) && node.op.ends_with('_') && !reads_strides(node);
    const c10::ArrayRef operands(node.operands);
    for (const ValueId value : values_in(
             is_in_place ? operands.slice(0, std::min<size_t>(1, operands.size())) : operands))
      needs_layout_[value] = true;
  }
}

std::optional<size_t> Dataflow::only_reader(ValueId value) const {
  if (readers_[value] != 1 || last_reader_[value] == nodes_) return std::nullopt;
  return last_reader_[value];
}

bool Dataflow::is_stable(ValueId value, size_t first, size_t last) const {
  const auto has_one_between = [&](const std::vector<size_t>& nodes) {
    const auto next = std::ranges::upper_bound(nodes, first);
    return next != nodes.end() && *next < last;
  };
  return !has_one_between(visible_writes_) && !has_one_between(writes_[roots_[value]]);
}

}  // namespace torchsmash
