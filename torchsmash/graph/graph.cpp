#include "torchsmash/graph/graph.h"

#include <algorithm>
#include <numeric>

namespace torchsmash {
namespace {

void collect_values(c10::ArrayRef<Operand> operands, std::vector<ValueId>& values) {
  for (const Operand& operand : operands) {
    if (operand.value) values.push_back(*operand.value);
    collect_values(operand.items, values);
  }
}

/// Returns the operand whose memory the node's result at `place` may share, or null.
const Operand* aliased_operand(const Node& node, size_t place) {
  if (node.schema == nullptr || node.operands.empty() || place >= node.schema->returns().size())
    return nullptr;
  // The schemas of these ops do not declare that they may return their input.
  if (node.op.ends_with("dropout") || node.op == "type_as" || node.op == "_unsafe_view")
    return node.operands.data();
  const c10::AliasInfo* const alias = node.schema->returns()[place].alias_info();
  if (alias == nullptr) return nullptr;
  for (size_t i = 0; alias->isWrite() && i < node.operands.size(); ++i) {
    const c10::AliasInfo* const other = node.schema->arguments()[i].alias_info();
    if (other != nullptr && other->beforeSets() == alias->beforeSets()) return &node.operands[i];
  }
  return node.operands.data();
}

/// The schemas of the norms do not declare that they update their running statistics.
bool updates_statistics(const Node& node) {
  const Operand* flag = node.operand(node.op == "instance_norm" ? "use_input_stats" : "training");
  return flag != nullptr && !(flag->literal.isBool() && !flag->literal.toBool());
}

}  // namespace

const Operand* Node::operand(std::string_view name) const {
  const std::optional<int> place =
      schema == nullptr ? std::nullopt : schema->argumentIndexWithName(name);
  return place && std::cmp_less(*place, operands.size()) ? &operands[*place] : nullptr;
}

ValueId Graph::add_value(std::string name) {
  names.push_back(std::move(name));
  return names.size() - 1;
}

std::vector<ValueId> values_in(c10::ArrayRef<Operand> operands) {
  std::vector<ValueId> values;
  collect_values(operands, values);
  return values;
}

std::vector<ValueId> alias_roots(const Graph& graph) {
  std::vector<ValueId> roots(graph.names.size());
  std::iota(roots.begin(), roots.end(), 0);
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.results.size(); ++i) {
      // The items of one returned list may be separate results.
      const bool is_list = node.schema != nullptr && node.schema->returns().size() == 1;
      const Operand* const source = aliased_operand(node, is_list ? 0 : i);
      if (source == nullptr || !source->value) continue;
      for (const ValueId result : values_in(node.results[i])) roots[result] = roots[*source->value];
    }
  }
  return roots;
}

std::vector<ValueId> values_written_by(const Node& node) {
  std::vector<ValueId> written;
  for (const Graph& body : node.bodies) {
    const std::vector<bool> inner = written_inputs(body);
    for (size_t i = 0; i < inner.size(); ++i) {
      if (inner[i]) collect_values(node.operands[node.operands.size() - inner.size() + i], written);
    }
  }
  if (node.schema == nullptr || node.op == "detach_") return written;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const c10::Argument& argument = node.schema->arguments()[i];
    if ((argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
        (argument.name().starts_with("running_") && updates_statistics(node)))
      collect_values(node.operands[i], written);
  }
  return written;
}

std::vector<bool> written_inputs(const Graph& graph) {
  const std::vector<ValueId> roots = alias_roots(graph);
  std::vector<bool> is_written(roots.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId value : values_written_by(node)) is_written[roots[value]] = true;
  }
  std::vector<bool> result;
  result.reserve(graph.inputs.size());
  for (const ValueId input : graph.inputs) result.push_back(is_written[input]);
  return result;
}

std::vector<int64_t> count_readers(const Graph& graph) {
  std::vector<ValueId> read = values_in(graph.outputs);
  for (const Node& node : graph.nodes) collect_values(node.operands, read);
  std::vector<int64_t> counts(graph.names.size());
  for (const ValueId value : read) ++counts[value];
  return counts;
}

}  // namespace torchsmash
