#pragma once

#include <ATen/ThreadLocalState.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "torchsmash/device/cuda_backend.h"

namespace torchsmash {

/// What a thread takes over from the one that it works for: LibTorch's modes, and its current GPU
/// and streams.
struct CallerState {
  /// Gives this thread that state while it lives.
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
