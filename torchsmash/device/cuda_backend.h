// The interface between the library and CUDA, apart from LibTorch's tensors.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <functional>
#include <vector>

#include "kernels/cuda/kernels.h"

namespace torchsmash {

struct CudaBackend {
  const kernels::cuda::Kernels& kernels;
  int (*device_count)();

  /// Whether LibTorch has set CUDA up. Asking does not start the driver, which would break a fork.
  bool (*is_in_use)();

  /// LibTorch's current device and stream.
  kernels::cuda::Target (*current_target)();

  /// Warms `work` up, captures it as a CUDA graph, and returns a function that replays it. With
  /// `may_wait` it first checks that the work never synchronizes with the GPU; during that check,
  /// synchronizing is an error in every thread.
  std::function<void()> (*capture)(const std::function<void()>& work, bool may_wait);

  /// Frees the workspace that cuBLAS keeps for this thread on the current stream.
  void (*release_workspace)();
};

/// Installs the backend at program start. cuda_libtorch.cpp calls this, or the tests' CPU emulator
/// does.
void install(const CudaBackend& backend);

bool has_cuda_backend();

/// This thread's current stream on each GPU that the process has used.
std::vector<c10::Stream> current_streams();

/// Throws, with the reason, unless packed weights can run on `device`.
void check_device(c10::Device device);

/// Returns the backend for a device other than the CPU. It throws as `check_device` does.
const CudaBackend& cuda_backend(c10::Device device);

}  // namespace torchsmash
