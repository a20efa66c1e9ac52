#include "torchsmash/analysis/op_profile.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>

#include "torchsmash/base/stopwatch.h"

namespace torchsmash {
namespace {

struct Timing : at::ObserverContext {
  Stopwatch stopwatch;
};

// LibTorch's callbacks carry no state. They also reach the threads that an op starts.
thread_local std::map<std::string, OpTime>* op_times = nullptr;
thread_local bool is_timing = false;

std::unique_ptr<at::ObserverContext> start_timing(const at::RecordFunction& /*op*/) {
  if (op_times == nullptr || std::exchange(is_timing, true)) return nullptr;
  return std::make_unique<Timing>();
}

void end_timing(const at::RecordFunction& op, at::ObserverContext* context) {
  if (context == nullptr) return;
  const double seconds = static_cast<Timing*>(context)->stopwatch.seconds();
  is_timing = false;
  constexpr std::string_view kNamespace = "aten::";
  std::string name = op.name();
  if (name.starts_with(kNamespace)) name.erase(0, kNamespace.size());
  OpTime& time = op_times->try_emplace(name, OpTime{name}).first->second;
  ++time.calls;
  time.seconds += seconds;
}

}  // namespace

std::vector<OpTime> profile_ops(const std::function<void()>& work) {
  std::map<std::string, OpTime> times;
  op_times = &times;
  const at::RecordFunctionGuard recording;
  const at::CallbackHandle handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback(start_timing, end_timing).scopes({at::RecordScope::FUNCTION}));
  const auto remove = c10::make_scope_exit([handle] {
    at::removeCallback(handle);
    op_times = nullptr;
  });
  work();
  std::vector<OpTime> sorted;
  sorted.reserve(times.size());
  for (auto& [name, time] : times) sorted.push_back(std::move(time));
  std::ranges::stable_sort(sorted, std::greater(), &OpTime::seconds);
  return sorted;
}

}  // namespace torchsmash
