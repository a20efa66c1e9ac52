#include "tests/cuda/probe-inl.h"

namespace torchsmash::kernels::cuda::testing {
namespace {

int attribute(cudaDeviceAttr name) {
  int value = 0;
  ptx::check(cudaDeviceGetAttribute(&value, name, 0));
  return value;
}

void* allocate(size_t bytes) {
  void* address = nullptr;
  ptx::check(cudaMalloc(&address, bytes));
  return address;
}

void copy(void* to, const void* from, size_t bytes) {
  ptx::check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

}  // namespace

const Device* gpu_device(std::string& reason) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    reason = std::string("there is no GPU: ") + cudaGetErrorString(status);
    return nullptr;
  }
  if (attribute(cudaDevAttrComputeCapabilityMajor) < 8) {
    reason = "the GPU's compute capability is below 8.0";
    return nullptr;
  }
  const bool is_hopper = attribute(cudaDevAttrComputeCapabilityMajor) == 9;
  static const Device device = {gpu_kernels(),
                                {nullptr, 0, attribute(cudaDevAttrMultiProcessorCount),
                                 attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), is_hopper},
                                allocate,
                                [](void* address) { cudaFree(address); },
                                copy,
                                copy,
                                launch_probe};
  return &device;
}

}  // namespace torchsmash::kernels::cuda::testing
