// All that the library needs of a GPU, besides LibTorch's tensors.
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

  /// Runs `work` a few times, records it as a CUDA graph, and returns what replays that. With
  /// `may_wait` it first checks that the work never waits for the GPU, which for that time makes a
  /// wait an error in every thread.
  std::function<void()> (*capture)(const std::function<void()>& work, bool may_wait);

  /// Frees the workspace that cuBLAS keeps for this thread on the current stream.
  void (*release_workspace)();
};

/// Called while a program starts: by cuda_libtorch.cpp, or by the tests' simulated GPU.
void install(const CudaBackend& backend);

bool has_cuda_backend();

/// This thread's current stream on each GPU that the process has used.
std::vector<c10::Stream> current_streams();

/// Throws, with the reason, unless packed weights can run on `device`.
void check_device(c10::Device device);

/// The same, for a device that is not the CPU.
const CudaBackend& cuda_backend(c10::Device device);

}  // namespace torchsmash
