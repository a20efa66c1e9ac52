#include "torchsmash/graph/executor.h"

#include <ATen/ScalarOps.h>

#include <map>
#include <ranges>

#include "torchsmash/base/fail.h"
#include "torchsmash/graph/in_place.h"

namespace torchsmash {
namespace {

/// Through the dispatcher, a question about a packed weight's shape would dequantize it.
Node::Operation shape_query(std::string_view op) {
  using c10::Stack;
  if (op == "sym_size")
    return [](const Node&, Stack& stack) { stack = {stack[0].toTensor().size(stack[1].toInt())}; };
  if (op == "sym_stride")
    return
        [](const Node&, Stack& stack) { stack = {stack[0].toTensor().stride(stack[1].toInt())}; };
  if (op == "sym_numel")
    return [](const Node&, Stack& stack) { stack = {stack[0].toTensor().numel()}; };
  return nullptr;
}

void renumber(std::vector<Operand>& operands, c10::function_ref<ValueId(ValueId)> change) {
  for (Operand& operand : operands) {
    if (operand.value) operand.value = change(*operand.value);
    renumber(operand.items, change);
  }
}

}  // namespace

Node dispatcher_node(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  Node node{.op = name.substr(name.rfind(':') + 1), .schema = &op.schema()};
  if (name.starts_with("aten::")) node.run = shape_query(node.op);
  if (node.run) return node;
  node.run = [op, in_place = in_place_variant(op)](const Node&, c10::Stack& stack) {
    (in_place && may_overwrite_first(stack) ? *in_place : op).callBoxed(stack);
  };
  return node;
}

c10::IValue convert_number(const c10::IValue& number, const c10::Type& type) {
  const at::Scalar scalar = number.toScalar();
  switch (type.kind()) {
    case c10::TypeKind::TensorType:
      // Unlike an ordinary 0-dim tensor, a wrapped number does not promote the result's dtype.
      return at::native::wrapped_scalar_tensor(scalar);
    case c10::TypeKind::FloatType:
      return scalar.toDouble();
    case c10::TypeKind::BoolType:
      return scalar.toBool();
    default:
      return scalar.toLong();
  }
}

void plan_lifetimes(Graph& graph) {
  std::vector<bool> is_read_later(graph.names.size());
  for (const ValueId value : values_in(graph.outputs)) is_read_later[value] = true;
  for (Node& node : std::views::reverse(graph.nodes)) {
    node.last_uses.clear();
    for (const std::vector<Operand>* operands : {&node.results, &node.operands}) {
      for (const ValueId value : values_in(*operands)) {
        if (!is_read_later[value]) node.last_uses.push_back(value);
        is_read_later[value] = true;
      }
    }
  }
}

Node enclosing_node(const Graph& graph, std::vector<Node> nodes, c10::ArrayRef<ValueId> results) {
  Node outer;
  Graph& body = outer.bodies.emplace_back();
  body.nodes = std::move(nodes);
  std::map<ValueId, ValueId> inner;
  for (Node& node : body.nodes) {
    renumber(node.operands, [&](ValueId value) {
      if (inner.contains(value)) return inner[value];
      outer.operands.push_back({.value = value});
      return inner[value] = body.inputs.emplace_back(body.add_value(graph.names[value]));
    });
    renumber(node.results,
             [&](ValueId value) { return inner[value] = body.add_value(graph.names[value]); });
  }
  for (const ValueId result : results) {
    outer.results.push_back({.value = result});
    body.outputs.push_back({.value = inner.at(result)});
  }
  plan_lifetimes(body);
  return outer;
}

Frame::Frame(const Graph& graph, c10::Stack inputs) : graph_(graph), values_(graph.names.size()) {
  if (inputs.size() != graph.inputs.size())
    fail("a graph takes {} values, and is given {}", graph.inputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) assign(graph.inputs[i], std::move(inputs[i]));
}

c10::IValue Frame::read(const Operand& operand) const {
  if (operand.value) {
    const c10::IValue& value = values_[*operand.value];
    return operand.type == nullptr ? value : convert_number(value, *operand.type);
  }
  if (operand.items.empty()) return operand.literal;
  c10::impl::GenericList list(operand.type);
  list.reserve(operand.items.size());
  for (const Operand& item : operand.items) list.push_back(read(item));
  return list;
}

void Frame::assign(ValueId id, c10::IValue value) {
  if (graph_.on_value) graph_.on_value(id, value);
  values_[id] = std::move(value);
}

void Frame::assign(const Node& node, c10::ArrayRef<Operand> results, c10::Stack& stack) {
  if (stack.size() < results.size())
    fail("{} gave {} results, and the graph names {}", node.op, stack.size(), results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (const std::optional<ValueId>& id = results[i].value) {
      assign(*id, std::move(stack[i]));
    } else if (!results[i].items.empty()) {
      c10::Stack items = stack[i].toListRef().vec();
      assign(node, results[i].items, items);
    }
  }
}

void Frame::release(c10::ArrayRef<ValueId> ids) {
  for (const ValueId id : ids) values_[id] = {};
}

c10::Stack Frame::run_from(size_t first_node) {
  c10::Stack stack;
  for (const Node& node : c10::ArrayRef(graph_.nodes).slice(first_node)) {
    for (const Operand& operand : node.operands) stack.push_back(read(operand));
    release(node.last_uses);  // An op may overwrite what the stack alone refers to.
    node.run(node, stack);
    assign(node, node.results, stack);
    stack.clear();
    release(node.last_uses);
  }
  for (const Operand& output : graph_.outputs) stack.push_back(read(output));
  return stack;
}

c10::Stack run_graph(const Graph& graph, c10::Stack inputs) {
  return Frame(graph, std::move(inputs)).run_from(0);
}

}  // namespace torchsmash
