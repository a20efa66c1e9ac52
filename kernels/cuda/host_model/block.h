// The threads of the block that is running.
#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "kernels/cuda/host_model/shared_memory.h"
#include "kernels/cuda/operands.h"

namespace torchsmash::kernels::cuda::host_model {

struct AsyncCopy {
  int to = 0;
  std::array<std::byte, 16> bytes = {};
};

struct Thread {
  int index = 0;
  int block_x = 0;
  int block_y = 0;
  SharedMemory* shared = nullptr;
  std::vector<AsyncCopy> uncommitted;
  std::deque<std::vector<AsyncCopy>> committed;
};

Thread& this_thread();

/// Carries out a warp's instruction, given each lane's operands.
using WarpInstruction = void (*)(std::span<void* const, kLanes> operands);

/// Returns once all lanes of this warp have come with the same instruction, and it has run.
void meet_warp(WarpInstruction instruction, void* operands);

}  // namespace torchsmash::kernels::cuda::host_model
