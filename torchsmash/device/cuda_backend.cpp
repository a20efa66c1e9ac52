#include "torchsmash/device/cuda_backend.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

const CudaBackend* installed = nullptr;

}  // namespace

void install(const CudaBackend& backend) { installed = &backend; }

bool has_cuda_backend() { return installed != nullptr; }

std::vector<c10::Stream> current_streams() {
  std::vector<c10::Stream> streams;
  const int count = installed != nullptr && installed->is_in_use() ? installed->device_count() : 0;
  for (c10::DeviceIndex i = 0; i < static_cast<c10::DeviceIndex>(count); ++i) {
    if (at::detail::getCUDAHooks().hasPrimaryContext(i))
      streams.push_back(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream({c10::kCUDA, i}));
  }
  return streams;
}

void check_device(c10::Device device) {
  if (!device.is_cpu()) cuda_backend(device);
}

const CudaBackend& cuda_backend(c10::Device device) {
  if (!device.is_cuda())
    fail(
        "packed weights run on the CPU and on CUDA, not on {}; torchsmash::unpack makes them plain",
        device.str());
  if (installed == nullptr)
    fail(
        "{} needs a torchsmash that is built with nvcc, against a LibTorch with CUDA, and this one "
        "is not",
        device.str());
  if (const int count = installed->device_count(); std::max<int>(device.index(), 0) >= count)
    fail_system("there is no {}: LibTorch finds {} GPU{}", device.str(), count,
                count == 1 ? "" : "s");
  return *installed;
}

}  // namespace torchsmash
