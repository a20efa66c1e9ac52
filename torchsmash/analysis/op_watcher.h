#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <string_view>
#include <vector>

namespace torchsmash {

struct OpCall {
  std::string_view name;
  std::vector<c10::IValue> arguments;
  c10::ArrayRef<c10::IValue> results;
  bool writes_in_place = false;
};

/// Runs `work`, and reports each op that `is_wanted` once it has finished, unless it is nested in
/// another such op. Ops of a forked call are reported on the fork's thread, one at a time.
void watch_ops(const std::function<void()>& work,
               const std::function<bool(std::string_view)>& is_wanted,
               const std::function<void(const OpCall&)>& report);

}  // namespace torchsmash
