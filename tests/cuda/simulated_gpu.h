#pragma once

#include <c10/core/Stream.h>

#include <set>

namespace torchsmash {

/// What the simulated GPU has been asked to do.
struct GpuLog {
  std::set<c10::StreamId> streams;  ///< That got an op or a launch.
  int transforms = 0;
  int captures = 0;
};

/// Since the last call.
GpuLog take_gpu_log();

}  // namespace torchsmash
