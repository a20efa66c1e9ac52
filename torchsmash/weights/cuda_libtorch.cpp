// The only file that needs a LibTorch with CUDA.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>

#include "torchsmash/fail.h"
#include "torchsmash/weights/cuda_backend.h"

namespace torchsmash {
namespace {

int device_count() { return c10::cuda::device_count(); }

kernels::cuda::Target current_target() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, name, stream.device_index()));
    return value;
  };
  if (attribute(cudaDevAttrComputeCapabilityMajor) < 8)
    fail("packed weights need compute capability 8.0 or more, which {} lacks",
         stream.device().str());
  return {stream.stream(), attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

std::function<void()> capture(const std::function<void()>& work) {
  // The default stream cannot be captured.
  c10::cuda::getCurrentCUDAStream().synchronize();
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  for (int i = 0; i < 3; ++i) work();  // Libraries set themselves up, and TorchScript compiles.
  guard.current_stream().synchronize();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  std::string cause;
  // The capture must end even if the work fails.
  for (const auto& step : {work, std::function<void()>([&] { graph->capture_end(); })}) {
    try {
      step();
    } catch (const std::exception& error) {
      if (cause.empty()) cause = error.what();
    }
  }
  if (!cause.empty())
    fail(
        "the model cannot be captured as a CUDA graph, as happens if it reads a tensor's values on "
        "the CPU: {}",
        cause.substr(0, cause.find('\n')));
  return [graph] { graph->replay(); };
}

const CudaBackend backend = {kernels::cuda::gpu_kernels(), device_count, current_target, capture};
const bool is_installed = (install(backend), true);

}  // namespace
}  // namespace torchsmash
