// What the instructions take, on a GPU and on the emulator.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/kernels.h"

namespace torchsmash::kernels::cuda {

/// Registers that one instruction loads or stores.
template <int kCount>
struct alignas(4 * kCount) Words : std::array<uint32_t, kCount> {};

using Sums = std::array<float, 4>;

/// Floats that one instruction loads or stores.
struct alignas(16) Quad : Sums {};

struct Grid {
  int blocks = 1;
  int blocks_y = 1;
  int threads = kWarps * kLanes;
  int shared_bytes = 0;

  /// On Hopper it may start before the kernel ahead of it ends, so it must wait for that itself.
  bool starts_early = false;
};

}  // namespace torchsmash::kernels::cuda
