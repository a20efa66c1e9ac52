#include "torchsmash/torchscript/lowering.h"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>
#include <map>

#include "torchsmash/graph/executor.h"

namespace torchsmash {
namespace {

/// Returns the operation of a node for which TorchScript's interpreter has an instruction, or null.
Node::Operation container_operation(const jit::Node& node) {
  using c10::Stack;
  using c10::ivalue::Tuple;
  if (node.kind() == c10::prim::TupleUnpack)
    return [](const Node&, Stack& stack) { stack = stack[0].toTupleRef().elements().vec(); };
  if (node.kind() == c10::prim::ListUnpack) {
    return [](const Node& own, Stack& stack) {
      stack = stack[0].toListRef().vec();
      TORCH_CHECK(stack.size() == own.results.size(), "Expected ", own.results.size(),
                  " elements in a list but found ", stack.size());
    };
  }
  if (node.kind() != c10::prim::TupleConstruct && node.kind() != c10::prim::DictConstruct)
    return nullptr;
  const c10::TypePtr type = node.output()->type();
  if (node.kind() == c10::prim::DictConstruct) {
    return [type](const Node&, Stack& stack) {
      const c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
      for (size_t i = 0; i < stack.size(); i += 2) dict.insert_or_assign(stack[i], stack[i + 1]);
      stack = {dict};
    };
  }
  if (type->expectRef<c10::TupleType>().name())
    return
        [type](const Node&, Stack& stack) { stack = {Tuple::createNamed(std::move(stack), type)}; };
  return [](const Node&, Stack& stack) { stack = {Tuple::create(std::move(stack))}; };
}

bool writes_container(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite() &&
         argument.type()->kind() != c10::TypeKind::TensorType;
}

class MethodLowering {
 public:
  std::optional<LoweredMethod> run(jit::Graph& method) {
    for (const jit::Value* input : method.inputs()) add_input(input);
    if (!std::ranges::all_of(method.nodes(), [&](const jit::Node* node) { return lower(*node); }))
      return std::nullopt;
    Graph& graph = result_.graph;
    graph.inputs.insert(graph.inputs.end(), constant_values_.begin(), constant_values_.end());
    graph.outputs = operands_of(method.outputs());
    plan_lifetimes(graph);
    return std::move(result_);
  }

 private:
  ValueId add_value(const jit::Value* value) {
    const ValueId id = result_.graph.add_value(value->debugName());
    operands_[value] = {.value = id};
    return id;
  }

  void add_input(const jit::Value* value) {
    input_places_[value] = result_.graph.inputs.size();
    result_.graph.inputs.push_back(add_value(value));
  }

  template <typename Values>
  std::vector<Operand> operands_of(const Values& values) const {
    return c10::fmap(values, [&](const jit::Value* value) { return operands_.at(value); });
  }

  bool lower_constant(const jit::Value* value) {
    std::optional<c10::IValue> constant = jit::toIValue(value);
    if (!constant) return false;
    if (constant->isTensor()) {
      constant_values_.push_back(add_value(value));
      result_.constants.push_back(*std::move(constant));
    } else {
      operands_[value] = {.literal = *std::move(constant)};
    }
    return true;
  }

  bool lower_attribute(const jit::Node& node) {
    const auto owner = input_places_.find(node.input());
    const auto type = node.input()->type()->cast<c10::ClassType>();
    if (owner == input_places_.end() || type == nullptr || !type->is_module()) return false;
    result_.attributes.push_back({owner->second, type->getAttributeSlot(node.s(c10::attr::name))});
    add_input(node.output());
    return true;
  }

  bool lower(const jit::Node& node) {
    if (!node.blocks().empty() || node.hasAttribute(c10::attr::Subgraph)) return false;
    if (node.kind() == c10::prim::Constant)
      return node.output()->type()->kind() == c10::TypeKind::FunctionType ||
             lower_constant(node.output());
    if (node.kind() == c10::prim::GetAttr) return lower_attribute(node);
    if (!std::ranges::all_of(node.inputs(),
                             [&](const jit::Value* one) { return operands_.contains(one); }))
      return false;
    if (node.kind() == c10::prim::ListConstruct) {
      const c10::TypePtr type = node.output()->type()->containedType(0);
      operands_[node.output()] = {.literal = c10::impl::GenericList(type),
                                  .items = operands_of(node.inputs()),
                                  .type = type};
      return true;
    }
    Node lowered = {.op = node.kind().toUnqualString(),
                    .run = container_operation(node),
                    .operands = operands_of(node.inputs())};
    if (!lowered.run) {
      const jit::Operator* op = node.maybeOperator();
      if (op == nullptr || op->schema().is_vararg() || op->schema().is_varret() ||
          std::ranges::any_of(op->schema().arguments(), writes_container))
        return false;
      lowered.schema = &op->schema();
      lowered.run = [run = op->getOperation(&node)](const Node&, c10::Stack& stack) mutable {
        run(stack);
      };
    }
    for (const jit::Value* output : node.outputs())
      lowered.results.push_back({.value = add_value(output)});
    result_.graph.nodes.push_back(std::move(lowered));
    return true;
  }

  LoweredMethod result_;
  std::map<const jit::Value*, Operand> operands_;
  std::map<const jit::Value*, size_t> input_places_;
  std::vector<ValueId> constant_values_;
};

}  // namespace

c10::Stack LoweredMethod::inputs_for(c10::ArrayRef<c10::IValue> arguments) const {
  c10::Stack inputs;
  inputs.reserve(graph.inputs.size());
  inputs.assign(arguments.begin(), arguments.end());
  for (const auto& [owner, slot] : attributes)
    inputs.push_back(inputs[owner].toObjectRef().getSlot(slot));
  inputs.insert(inputs.end(), constants.begin(), constants.end());
  return inputs;
}

std::vector<bool> LoweredMethod::held_inputs() const {
  std::vector<bool> is_held(graph.inputs.size() - attributes.size() - constants.size());
  is_held.resize(graph.inputs.size(), true);
  return is_held;
}

std::optional<LoweredMethod> lower_method(jit::Graph& method) {
  const std::shared_ptr<jit::Graph> inlined = method.copy();
  jit::Inline(*inlined);
  return MethodLowering().run(*inlined);
}

}  // namespace torchsmash
