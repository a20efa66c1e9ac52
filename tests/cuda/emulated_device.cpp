#include "kernels/cuda/emulator/emulator.h"
#include "tests/cuda/probe-inl.h"

namespace torchsmash::kernels::cuda::testing {

const Device& model_device() {
  static const Device device = {
      model_kernels(),
      {.processors = 132, .shared_bytes = 227 * 1024, .is_hopper = true},  // An H100's.
      emulator::allocate,
      emulator::release,
      [](void* to, const void* from, size_t bytes) {
        std::memcpy(emulator::on_host(to, bytes), from, bytes);
      },
      [](void* to, const void* from, size_t bytes) {
        std::memcpy(to, emulator::on_host(from, bytes), bytes);
      },
      launch_probe};
  return device;
}

#ifndef TORCHSMASH_HAS_NVCC
const Device* gpu_device(std::string& reason) {
  reason = "the build found no nvcc";
  return nullptr;
}
#endif

}  // namespace torchsmash::kernels::cuda::testing
