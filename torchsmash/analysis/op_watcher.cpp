#include "torchsmash/analysis/op_watcher.h"

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <mutex>

#include "torchsmash/base/thread_mode.h"

namespace torchsmash {
namespace {

struct Watch {
  const std::function<bool(std::string_view)>& is_wanted;
  const std::function<void(const OpCall&)>& report;
  mutable std::mutex reporting = {};
};

struct Running : at::ObserverContext {
  OpCall call;
  size_t results = 0;
};

// LibTorch's callbacks carry no state, so there is one watch at a time.
const Watch* watch = nullptr;
thread_local bool is_in_wanted_op = false;

// TorchScript's interpreter passes its whole stack, which ends in the arguments or the results.
std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& op) {
  if (is_in_wanted_op || !watch->is_wanted(op.name())) return nullptr;
  const std::optional<c10::FunctionSchema> schema = op.operator_schema();
  const c10::ArrayRef<const c10::IValue> stack = op.inputs();
  if (!schema || stack.size() < schema->arguments().size()) return nullptr;
  auto running = std::make_unique<Running>();
  running->call = {.name = op.name(), .writes_in_place = schema->is_mutable()};
  running->call.arguments.assign(stack.end() - schema->arguments().size(), stack.end());
  running->results = schema->returns().size();
  is_in_wanted_op = true;
  return running;
}

void on_end(const at::RecordFunction& op, at::ObserverContext* context) {
  if (context == nullptr) return;
  const auto leave = c10::make_scope_exit([] { is_in_wanted_op = false; });
  auto& running = static_cast<Running&>(*context);
  const c10::ArrayRef<c10::IValue> stack = op.outputs();
  if (stack.size() < running.results) return;  // It has thrown.
  running.call.results = stack.slice(stack.size() - running.results);
  const std::scoped_lock lock(watch->reporting);
  watch->report(running.call);
}

}  // namespace

void watch_ops(const std::function<void()>& work,
               const std::function<bool(std::string_view)>& is_wanted,
               const std::function<void(const OpCall&)>& report) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const Watch current{is_wanted, report};
  watch = &current;
  const ThreadMode op_by_op(ThreadMode::kOpByOp);
  const at::RecordFunctionGuard recording;
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  const auto remove = c10::make_scope_exit([handle] {
    at::removeCallback(handle);
    watch = nullptr;
  });
  work();
}

}  // namespace torchsmash
