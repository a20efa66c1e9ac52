// Hands LibTorch's tensors to the CUDA kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/device/cuda_backend.h"

namespace torchsmash {

/// Returns a tensor's pointer and element type. The pointer is null for an undefined tensor.
inline kernels::cuda::Floats floats_of(const at::Tensor& tensor) {
  using enum kernels::cuda::Type;
  if (!tensor.defined()) return {};
  const at::ScalarType type = tensor.scalar_type();
  return {tensor.data_ptr(), type == at::kHalf ? kF16 : type == at::kBFloat16 ? kBf16 : kF32};
}

/// Returns the type in which the kernels handle `type`. They do not support f64.
inline at::ScalarType kernel_type(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 ? type : at::kFloat;
}

/// Calls `launch(kernels, target)` with `device` as the current one.
template <typename Launch>
void launch_on(at::Device device, const Launch& launch) {
  const CudaBackend& backend = cuda_backend(device);
  const c10::DeviceGuard guard(device);
  const kernels::cuda::Target target = backend.current_target();
  try {
    launch(backend.kernels, target);
  } catch (const std::runtime_error& error) {
    fail_system("on {}, {}", device.str(), error.what());
  }
}

}  // namespace torchsmash
