// Gives a LibTorch without CUDA a device "cuda", so that the library's way to a GPU can be tested.
//
// Its memory is the emulator's, so code that reads it as the CPU's crashes. Our kernels run on
// that model. LibTorch's ops run on the CPU, and refuse a mix of devices as they do on a GPU.
#include "tests/cuda/simulated_gpu.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

#include "kernels/cuda/emulator/emulator.h"
#include "torchsmash/device/cuda_backend.h"

namespace at {

struct SimulatedHooks final : CUDAHooksInterface {
  explicit SimulatedHooks(CUDAHooksArgs /*none*/) {}
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex /*index*/) const override { return true; }
};

C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, SimulatedHooks)

}  // namespace at

namespace torchsmash {
namespace {

namespace emulator = kernels::cuda::emulator;
using Guard = c10::impl::FakeGuardImpl<c10::kCUDA>;

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

std::mutex log_mutex;
GpuLog gpu_log;

void log_work(int GpuLog::* count = nullptr) {
  const std::scoped_lock lock(log_mutex);
  gpu_log.streams.insert(Guard::getCurrentStreamIdFor(0));
  if (count != nullptr) ++(gpu_log.*count);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = emulator::allocate(bytes);
    return {address, address, emulator::release, {c10::kCUDA, 0}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(emulator::on_host(to, bytes), emulator::on_host(from, bytes), bytes);
  }
};

at::Tensor shaped_like(const at::Tensor& like, c10::Storage storage) {
  const auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  return result;
}

c10::Storage uploaded(const c10::Storage& host) {
  static auto* const allocator = new DeviceAllocator;
  c10::Storage storage({}, host.sym_nbytes(), allocator, /*resizable=*/true);
  if (host.nbytes() > 0)
    std::memcpy(emulator::on_host(storage.data(), host.nbytes()), host.data(), host.nbytes());
  return storage;
}

template <typename Change>
c10::IValue with_changed(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_changed(item, change));
  return list;
}

/// The CPU's view of one op's tensors.
class Mirror {
 public:
  at::Tensor to_host(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    auto& [device, host] = storages_[storage.unsafeGetStorageImpl()];
    if (!host) {
      device = storage;
      host = c10::Storage({}, storage.nbytes(),
                          {emulator::on_host(storage.data(), storage.nbytes()), c10::kCPU},
                          c10::GetCPUAllocator(), /*resizable=*/true);
    }
    return tensors_.emplace_back(tensor, shaped_like(tensor, host)).second;
  }

  /// A result may be an argument, which may have grown, or a view of one.
  at::Tensor to_device(const at::Tensor& result, bool may_be_argument) {
    c10::Storage storage;
    for (const auto& [device, host] : std::views::values(storages_)) {
      if (!host.is_alias_of(result.storage())) continue;
      storage = device;
      if (host.nbytes() == device.nbytes()) break;
      device.set_data_ptr_noswap(std::move(uploaded(host).mutable_data_ptr()));
      device.set_nbytes(host.nbytes());
    }
    if (!storage) storage = uploaded(result.storage());
    bool is_inference = c10::InferenceMode::is_enabled();
    for (const auto& [device, host] : tensors_) {
      if (host.is_alias_of(result)) is_inference = device.is_inference();
      if (!may_be_argument || !host.is_same(result)) continue;
      if (!device.storage().is_alias_of(storage))
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                          host.storage_offset());
      return device;
    }
    const c10::InferenceMode mode(is_inference);
    return shaped_like(result, storage);
  }

 private:
  std::map<const c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const bool copies = schema.name() == "aten::copy_";
  const size_t first = stack->size() - schema.arguments().size();
  const bool copies_to_host = copies && stack->at(first).toTensor().is_cpu();
  log_work();
  Mirror mirror;
  for (size_t i = first; i < stack->size(); ++i) {
    const bool may_be_on_cpu =
        copies || (stack->at(i).isList() &&
                   schema.arguments()[i - first].name() == "indices");  // Indices may.
    stack->at(i) = with_changed(stack->at(i), [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) return mirror.to_host(tensor);
      TORCH_CHECK(may_be_on_cpu || tensor.dim() == 0, schema.name(),
                  " expected all tensors to be on the same device");
      return tensor;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (size_t i = first; i < stack->size() && !copies_to_host; ++i)
    stack->at(i) = with_changed(stack->at(i), [&](const at::Tensor& result) {
      return mirror.to_device(result, schema.is_mutable());
    });
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// These would otherwise look for CUDA's own code.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (const char* name : {"copy_", "convolution", "_convolution", "scaled_dot_product_attention",
                           "batch_norm", "rms_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

const kernels::cuda::Kernels logged_kernels = [] {
  kernels::cuda::Kernels all = kernels::cuda::model_kernels();
  all.transform = [](const kernels::cuda::Target& target,
                     const kernels::cuda::Transform& transform) {
    log_work(&GpuLog::transforms);
    kernels::cuda::model_kernels().transform(target, transform);
  };
  return all;
}();

const CudaBackend backend = {logged_kernels,
                             [] { return 1; },
                             [] { return true; },
                             [] {
                               log_work();
                               return kernels::cuda::Target{.processors = 4,
                                                            .shared_bytes = 99 * 1024};
                             },
                             [](const std::function<void()>& work, bool /*may_wait*/) {
                               log_work(&GpuLog::captures);
                               work();
                               return work;
                             },
                             [] {}};
const bool is_installed = (install(backend), true);

}  // namespace

GpuLog take_gpu_log() {
  const std::scoped_lock lock(log_mutex);
  return std::exchange(gpu_log, {});
}

}  // namespace torchsmash
