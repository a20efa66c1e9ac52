#include "torchsmash/graph/optimized/fused_operation.h"

#include <ATen/record_function.h>

namespace torchsmash {

void FusedOperation::operator()(const Node& node, c10::Stack& stack) const {
  RECORD_FUNCTION(node.op, c10::ArrayRef<const c10::IValue>());
  const Graph& body = node.bodies[0];
  std::array<c10::intrusive_ptr<torch::CustomClassHolder>, 3> held;
  at::Tensor earlier_weight;
  for (size_t i = 0; i < links.size(); ++i) {
    c10::IValue& link = stack[body.inputs.size() + i];
    if (links[i] == kEarlierWeight) {
      earlier_weight = std::move(link).toTensor();
    } else if (link.isCapsule()) {
      held.at(links[i]) = std::move(link).toCapsule();
    }
  }
  stack.resize(body.inputs.size());
  const Links given = {static_cast<SharedQuantization*>(held[kShared].get()),
                       static_cast<StaticLink*>(held[kInput].get()),
                       static_cast<StaticLink*>(held[kOutput].get()), std::move(earlier_weight)};
  Frame frame(body, std::move(stack));
  Computed done = kernel(body, frame, given);
  if (done.nodes > 0) {
    frame.assign(values_in(body.nodes[done.nodes - 1].results)[0], std::move(done.result));
  } else if (given.has_codes()) {
    const ValueId image = body.inputs[0];
    frame.assign(image, given.input->floats_of(frame.read({.value = image}).toTensor()));
  }
  stack = frame.run_from(done.nodes);
}

void add_link(Node& node, FusedOperation::Link link, ValueId value) {
  node.run.target<FusedOperation>()->links.push_back(link);
  node.operands.push_back({.value = value});
}

}  // namespace torchsmash
