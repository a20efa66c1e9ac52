// The two places where the kernels' tests run.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/kernels.h"

namespace torchsmash::kernels::cuda::testing {

struct Device {
  const Kernels& kernels;
  Target target;
  void* (*allocate)(size_t bytes);
  void (*release)(void* address);
  void (*upload)(void* to, const void* from, size_t bytes);
  void (*download)(void* to, const void* from, size_t bytes);
  void (*probe)(const Target& target, const uint32_t* inputs, uint32_t* outputs);
};

const Device& model_device();

/// Null, with the reason, if there is none.
const Device* gpu_device(std::string& reason);

inline constexpr int kProbeThreads = 4 * kLanes;
inline constexpr int kProbeInputs = 16;  ///< Words for each thread.
inline constexpr int kProbeOutputs = 48;

/// Frees all that it has handed out when it ends.
class Arena {
 public:
  explicit Arena(const Device& device) : device_(device) {}

  /// Null for no values.
  template <typename T>
  T* upload(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    void* address =
        held_.emplace_back(device_.allocate(sizeof(T) * values.size()), device_.release).get();
    device_.upload(address, values.data(), sizeof(T) * values.size());
    return static_cast<T*>(address);
  }

  /// Full of NaN.
  std::byte* scratch(size_t bytes) { return upload(std::vector(bytes, std::byte{0xFF})); }

  template <typename T>
  std::vector<T> download(const void* address, size_t count) const {
    std::vector<T> values(count);
    device_.download(values.data(), address, sizeof(T) * count);
    return values;
  }

 private:
  const Device& device_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> held_;
};

}  // namespace torchsmash::kernels::cuda::testing
