// The threads of the block that is running.
#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "kernels/cuda/emulator/instructions.h"

namespace torchsmash::kernels::cuda::emulator {

struct AsyncCopy {
  int to = 0;
  std::array<std::byte, 16> bytes = {};
};

struct Thread {
  int index = 0;
  int block_x = 0;
  int block_y = 0;
  SharedMemory* shared = nullptr;
  bool has_waited = true;  ///< For earlier kernels.
  std::vector<AsyncCopy> uncommitted;
  std::deque<std::vector<AsyncCopy>> committed;

  bool has_started_products = false;
  std::vector<WarpgroupOperands> uncommitted_products;
  std::deque<std::vector<WarpgroupOperands>> committed_products;
  std::vector<int> product_addresses;  ///< Of B, in which a warpgroup must agree.
};

Thread& this_thread();

/// Carries out a warp's instruction, given each lane's operands.
using WarpInstruction = void (*)(std::span<void* const, kLanes> operands);

/// `mma` on the operands of all lanes.
void multiply_fragments(std::span<void* const, kLanes> lanes);

/// Returns once all lanes of this warp have come with the same instruction, and it has run.
void meet_warp(WarpInstruction instruction, void* operands);

}  // namespace torchsmash::kernels::cuda::emulator
