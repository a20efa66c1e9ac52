#include "torchsmash/graph/optimized/fused_operation.h"

#include <ATen/record_function.h>

namespace torchsmash {
namespace {

void set_link(Links& links, FusedOperation::Link which, const c10::IValue& value) {
  if (value.isNone()) return;
  if (which == FusedOperation::kEarlierWeight) {
    links.earlier_weight = value.toTensor();
    return;
  }
  torch::CustomClassHolder* const held = value.toCapsule().get();
  if (which == FusedOperation::kShared) {
    links.shared = static_cast<SharedQuantization*>(held);
  } else if (which == FusedOperation::kOther) {
    links.others.push_back(static_cast<StaticLink*>(held));
  } else {
    (which == FusedOperation::kInput ? links.input : links.output) = static_cast<StaticLink*>(held);
  }
}

/// Gives the reference executor floats in place of the link's codes.
void restore_floats(const Graph& body, Frame& frame, const StaticLink* link) {
  if (link == nullptr || !link->stand_in.defined()) return;
  for (const ValueId input : body.inputs) {
    const c10::IValue& value = frame[input];
    if (value.isTensor() && value.toTensor().is_same(link->stand_in))
      frame.assign(input, link->floats());
  }
}

}  // namespace

void FusedOperation::operator()(const Node& node, c10::Stack& stack) const {
  RECORD_FUNCTION(node.op, c10::ArrayRef<const c10::IValue>());
  const Graph& body = node.bodies[0];
  c10::SmallVector<c10::IValue, 4> held;
  Links given = {.plan = plan.get()};
  for (size_t i = 0; i < links.size(); ++i)
    set_link(given, links[i], held.emplace_back(std::move(stack[body.inputs.size() + i])));
  stack.resize(body.inputs.size());
  Frame frame(body, std::move(stack));
  Computed done = kernel(body, frame, given);
  if (done.nodes > 0)
    frame.assign(values_in(body.nodes[done.nodes - 1].results)[0], std::move(done.result));
  if (done.previous.defined())
    frame.assign(values_in(body.nodes[done.nodes - 2].results)[0], std::move(done.previous));
  if (done.nodes < body.nodes.size()) {
    restore_floats(body, frame, given.input);
    for (const StaticLink* link : given.others) restore_floats(body, frame, link);
  }
  stack = frame.run_from(done.nodes);
}

std::optional<ValueId> outer_value(const Node& node, std::optional<ValueId> inner) {
  const std::vector<ValueId>& inputs = node.bodies[0].inputs;
  const auto place = std::ranges::find(inputs, inner);
  return place == inputs.end() ? std::nullopt : node.operands[place - inputs.begin()].value;
}

Frame frame_of(const Node& fused, const Frame& outer) {
  return {fused.bodies[0],
          c10::fmap(fused.operands, [&](const Operand& one) { return outer.read(one); })};
}

void add_link(Node& node, FusedOperation::Link link, ValueId value) {
  node.run.target<FusedOperation>()->links.push_back(link);
  node.operands.push_back({.value = value});
}

}  // namespace torchsmash
