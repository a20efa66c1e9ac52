// Follows the held tensors through a method's graph.
#include "torchsmash/pt2/weight_uses.h"

namespace torchsmash::pt2 {
namespace {

/// The flow of an operand, or of all items of a list.
Flow flow_of(const Operand& operand, const std::vector<Flow>& flows) {
  Flow all;
  for (const ValueId value : values_in(operand)) all.merge(flows[value]);
  return all;
}

/// Returns the flows of the graph's outputs.
std::vector<Flow> follow_graph(const Graph& graph, const std::vector<Flow>& inputs,
                               ModuleUses& uses) {
  std::vector<Flow> flows(graph.names.size());
  std::vector<const Node*> producers(graph.names.size());
  for (size_t i = 0; i < inputs.size(); ++i) flows[graph.inputs[i]] = inputs[i];
  for (const Node& node : graph.nodes) {
    const auto operands =
        c10::fmap(node.operands, [&](const Operand& one) { return flow_of(one, flows); });
    const std::vector<ValueId> results = values_in(node.results);
    for (const Graph& body : node.bodies) {
      std::vector<Flow> passed(operands.end() - std::ssize(body.inputs), operands.end());
      // A body that is mapped over a stack sees one matrix of it.
      for (Flow& flow : passed) {
        for (WeightView& view : flow.views)
          view.reshaped = view.reshaped ||
                          ((node.op == "scan" || node.op == "map_impl") && view.weight->dim() == 3);
      }
      const std::vector<Flow> returned = follow_graph(body, passed, uses);
      for (size_t i = 0; i < std::min(results.size(), returned.size()); ++i)
        flows[results[i]].merge(returned[i]);
    }
    for (const ValueId result : results) producers[result] = &node;
    if (node.schema == nullptr) continue;
    const Operand* groups = node.operand("groups");
    const Node* size = groups != nullptr && groups->value ? producers[*groups->value] : nullptr;
    const Flow flow = follow_op(
        {.name = node.schema->name(),
         .schema = node.schema,
         .inputs = operands,
         .constant =
             [&](size_t i) {
               return node.operands[i].is_literal() ? std::optional(node.operands[i].literal)
                                                    : std::nullopt;
             },
         .gives_only_numbers =
             !node.schema->returns().empty() &&
             std::ranges::none_of(node.schema->returns(), may_hold_tensor, &c10::Argument::type),
         .has_group_for_each_row = size != nullptr && size->op == "sym_size" &&
                                   size->operands[0].value == node.operands[1].value &&
                                   size->operands[1].literal == 0},
        uses);
    if (std::ranges::none_of(node.schema->returns(), may_hold_tensor, &c10::Argument::type))
      continue;
    for (const ValueId result : results) flows[result] = flow;
  }
  return c10::fmap(graph.outputs, [&](const Operand& output) { return flow_of(output, flows); });
}

}  // namespace

ModuleUses find_uses(const Archive& archive) {
  ModuleUses uses;
  for (const std::shared_ptr<const Method>& method : archive.methods) {
    const Graph& graph = method->graph();
    const std::vector<int64_t> readers = count_readers(graph);
    const std::vector<bool> is_written = written_inputs(graph);
    std::vector<Flow> inputs(graph.inputs.size(), {.scale = Scale::kRaw});
    for (size_t i = 0; i < inputs.size(); ++i) {
      const std::string& name = method->held_names()[i];
      if (name.empty()) continue;
      const c10::TensorImpl* tensor = method->tensors().at(name).tensor.unsafeGetTensorImpl();
      inputs[i] = {.views = {{tensor}}};
      if (readers[graph.inputs[i]] > 0) uses.fetched.insert(tensor);
      if (is_written[i]) uses.tensors[tensor].writing_op = "the program";
    }
    for (const Flow& output : follow_graph(graph, inputs, uses)) {
      for (const WeightView& view : output.views) uses.tensors[view.weight].other_op = "return";
    }
  }
  return uses;
}

}  // namespace torchsmash::pt2
