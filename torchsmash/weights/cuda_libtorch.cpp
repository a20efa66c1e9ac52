// The only file that needs a LibTorch with CUDA.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>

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

[[noreturn]] void refuse_capture(std::string_view cause) {
  fail(
      "the model cannot be captured as a CUDA graph, as happens if it reads a tensor's values on "
      "the CPU: {}",
      cause);
}

/// A capture that fails leaves LibTorch's allocator damaged, so the usual cause is sought first.
void run_without_waiting(const std::function<void()>& work) {
  c10::cuda::WarningState& state = c10::cuda::warning_state();
  const auto restore = c10::make_scope_exit(
      [&, mode = state.get_sync_debug_mode()] { state.set_sync_debug_mode(mode); });
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
  try {
    work();
  } catch (const std::exception& error) {
    refuse_capture(first_line(error));
  }
}

std::function<void()> capture(const std::function<void()>& work) {
  // The default stream cannot be captured. One other serves all graphs, as cuBLAS keeps a workspace
  // for each stream.
  static std::map<c10::DeviceIndex, c10::cuda::CUDAStream> streams;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  c10::cuda::getCurrentCUDAStream().synchronize();
  const c10::cuda::CUDAStreamGuard guard(
      streams.emplace(c10::cuda::current_device(), c10::cuda::getStreamFromPool()).first->second);
  for (int i = 0; i < 2; ++i) work();  // Libraries set themselves up, and TorchScript compiles.
  run_without_waiting(work);
  guard.current_stream().synchronize();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  std::string cause;
  // The capture must end even if the work fails.
  for (const auto& step : {work, std::function<void()>([&] { graph->capture_end(); })}) {
    try {
      step();
    } catch (const std::exception& error) {
      if (cause.empty()) cause = first_line(error);
    }
  }
  if (!cause.empty()) refuse_capture(cause);
  return [graph] { graph->replay(); };
}

const CudaBackend backend = {kernels::cuda::gpu_kernels(), device_count, current_target, capture};
const bool is_installed = (install(backend), true);

}  // namespace
}  // namespace torchsmash
