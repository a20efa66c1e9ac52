#include "torchsmash/graph/control_flow.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/graph/executor.h"
#include "torchsmash/graph/numbers.h"

namespace torchsmash {
namespace {

/// Runs one step of a loop, and moves its first results into the start of `stack`.
c10::Stack run_step(const Graph& body, c10::Stack& stack, size_t carried) {
  c10::Stack results = run_graph(body, stack);
  if (results.size() < carried)
    fail("a loop carries {} values, and its body returns {}", carried, results.size());
  const auto others = results.begin() + static_cast<ptrdiff_t>(carried);
  std::move(results.begin(), others, stack.begin());
  results.erase(results.begin(), others);
  return results;
}

}  // namespace

Node::Operation grad_mode_operation(bool enabled) {
  return [=](const Node& node, c10::Stack& stack) {
    const at::AutoGradMode mode(enabled);
    stack = run_graph(node.bodies[0], std::move(stack));
  };
}

Node::Operation autocast_operation(std::optional<c10::DeviceType> device, at::ScalarType type,
                                   bool enabled) {
  namespace autocast = at::autocast;
  if (!device)
    return [](const Node& node, c10::Stack& stack) {
      stack = run_graph(node.bodies[0], std::move(stack));
    };
  return [=, device = *device](const Node& node, c10::Stack& stack) {
    const auto restore =
        c10::make_scope_exit([device, was_enabled = autocast::is_autocast_enabled(device),
                              before = autocast::get_autocast_dtype(device)] {
          if (autocast::decrement_nesting() == 0) autocast::clear_cache();
          autocast::set_autocast_enabled(device, was_enabled);
          autocast::set_autocast_dtype(device, before);
        });
    autocast::increment_nesting();
    autocast::set_autocast_enabled(device, enabled);
    autocast::set_autocast_dtype(device, type);
    stack = run_graph(node.bodies[0], std::move(stack));
  };
}

Node::Operation branch_operation() {
  return [](const Node& node, c10::Stack& stack) {
    const Graph& taken = node.bodies[is_true(stack[0]) ? 0 : 1];
    stack.erase(stack.begin());
    stack = run_graph(taken, std::move(stack));
  };
}

Node::Operation while_operation(size_t carried) {
  return [=](const Node& node, c10::Stack& stack) {
    while (is_true(run_graph(node.bodies[0], stack).at(0)))
      run_step(node.bodies[1], stack, carried);
    stack.resize(carried);
  };
}

Node::Operation scan_operation(size_t carried, size_t scanned) {
  return [=](const Node& node, c10::Stack& stack) {
    const c10::Stack whole = c10::ArrayRef(stack).slice(carried, scanned).vec();
    const int64_t steps = whole.empty() ? 0 : whole[0].toTensor().size(0);
    if (steps == 0) fail("{} has nothing to iterate over", node.op);
    std::vector<std::vector<at::Tensor>> outputs;
    for (int64_t step = 0; step < steps; ++step) {
      for (size_t i = 0; i < scanned; ++i) stack[carried + i] = whole[i].toTensor()[step];
      const c10::Stack results = run_step(node.bodies[0], stack, carried);
      outputs.resize(results.size());
      for (size_t i = 0; i < results.size(); ++i) outputs[i].push_back(results[i].toTensor());
    }
    stack.resize(carried);
    for (const std::vector<at::Tensor>& slices : outputs) stack.emplace_back(at::stack(slices));
  };
}

}  // namespace torchsmash
