#pragma once

#include <ATen/ThreadLocalState.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "torchsmash/device/cuda_backend.h"

namespace torchsmash {

/// The thread-local state that a worker inherits from its caller: LibTorch's modes, and the current
/// GPU and streams.
struct CallerState {
  /// Applies the state to this thread for the guard's lifetime.
  class Guard {
   public:
    explicit Guard(const CallerState& state)
        : modes_(state.modes), device_(state.device), streams_(state.streams) {}

   private:
    at::ThreadLocalStateGuard modes_;
    c10::OptionalDeviceGuard device_;
    c10::MultiStreamGuard streams_;
  };

  at::ThreadLocalState modes = {};
  std::vector<c10::Stream> streams = current_streams();
  std::optional<c10::Device> device =
      streams.empty() ? std::nullopt
                      : std::optional(c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice());
};

}  // namespace torchsmash
