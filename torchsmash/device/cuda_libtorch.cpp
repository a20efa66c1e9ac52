// The only file that needs a LibTorch with CUDA.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>

#include "torchsmash/base/fail.h"
#include "torchsmash/device/cuda_backend.h"

namespace torchsmash {
namespace {

int device_count() { return c10::cuda::device_count(); }

bool is_in_use() { return c10::cuda::CUDACachingAllocator::get()->initialized(); }

kernels::cuda::Target current_target() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const cudaDeviceProp& gpu =
      *at::cuda::getDeviceProperties(stream.device_index());  // It is cached.
  if (gpu.major < 8)
    fail("packed weights need compute capability 8.0 or more, which {} lacks",
         stream.device().str());
  return {stream.stream(), stream.device_index(), gpu.multiProcessorCount,
          static_cast<int>(gpu.sharedMemPerBlockOptin), gpu.major == 9 && gpu.minor == 0};
}

void release_workspace() {
  const std::tuple<void*, void*> key = {at::cuda::getCurrentCUDABlasHandle(),
                                        c10::cuda::getCurrentCUDAStream().stream()};
  for (auto* workspaces : {&at::cuda::cublas_handle_stream_to_workspace(),
                           &at::cuda::cublaslt_handle_stream_to_workspace()}) {
    const std::scoped_lock lock(workspaces->mutex);
    workspaces->map.erase(key);
  }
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

/// The default stream cannot be captured, and one from LibTorch's pool may be in use. One stream
/// serves all graphs of a GPU, as cuBLAS keeps a workspace for each.
c10::cuda::CUDAStream capture_stream() {
  static std::map<c10::DeviceIndex, cudaStream_t> streams;
  const c10::DeviceIndex device = c10::cuda::current_device();
  cudaStream_t& stream = streams[device];
  if (stream == nullptr) C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return c10::cuda::getStreamFromExternal(stream, device);
}

std::function<void()> capture(const std::function<void()>& work, bool may_wait) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  c10::cuda::getCurrentCUDAStream().synchronize();
  const c10::cuda::CUDAStreamGuard guard(capture_stream());
  work();  // Libraries set themselves up.
  if (may_wait) {
    work();  // TorchScript compiles.
    run_without_waiting(work);
  }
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

const CudaBackend backend = {kernels::cuda::gpu_kernels(),
                             device_count,
                             is_in_use,
                             current_target,
                             capture,
                             release_workspace};
const bool is_installed = (install(backend), true);

}  // namespace
}  // namespace torchsmash
