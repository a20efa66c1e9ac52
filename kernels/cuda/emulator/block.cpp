#include "kernels/cuda/emulator/block.h"

#include <ucontext.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>

#include "kernels/cuda/emulator/emulator.h"
#include "kernels/cuda/emulator/instructions.h"

namespace torchsmash::kernels::cuda::emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

struct Fiber {
  enum class State { kReady, kAtWarp, kAtBarrier, kEnded };

  Thread thread;
  State state = State::kReady;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
  int barriers = 0;
  ucontext_t context = {};
};

using State = Fiber::State;

// One launch runs at a time.
ucontext_t scheduler;
Fiber* running = nullptr;
const std::function<void()>* kernel_body = nullptr;
std::exception_ptr failure;
int skipped_barrier = -1;
int last_barriers = 0;

void start_fiber() {
  try {
    (*kernel_body)();
  } catch (...) {
    failure = std::current_exception();
  }
  running->state = State::kEnded;
}

void pause(State state) {
  running->state = state;
  swapcontext(&running->context, &scheduler);
}

/// Until each lane is at a barrier or has ended.
void run_warp(std::span<Fiber, kLanes> lanes) {
  while (true) {
    for (Fiber& lane : lanes) {
      if (lane.state != State::kReady) continue;
      running = &lane;
      swapcontext(&scheduler, &lane.context);
      if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
    }
    if (std::ranges::count(lanes, State::kAtWarp, &Fiber::state) == 0) return;
    std::array<void*, kLanes> operands = {};
    for (int i = 0; i < kLanes; ++i) {
      if (lanes[i].state != State::kAtWarp || lanes[i].instruction != lanes[0].instruction)
        throw Fault("a lane is missing from its warp's instruction");
      operands.at(i) = lanes[i].operands;
      lanes[i].state = State::kReady;
    }
    lanes[0].instruction(operands);
  }
}

void run_block(const Grid& grid, int x, int y) {
  static const auto stacks = std::make_unique_for_overwrite<std::byte[]>(kMaxThreads * kStackBytes);
  SharedMemory shared(grid.shared_bytes, grid.threads);
  std::vector<Fiber> fibers(grid.threads);
  for (int i = 0; i < grid.threads; ++i) {
    Fiber& fiber = fibers[i];
    fiber.thread = {i, x, y, &shared, !grid.starts_early};
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = &stacks[i * kStackBytes], .ss_size = kStackBytes};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, start_fiber, 0);
  }
  while (true) {
    for (int first = 0; first < grid.threads; first += kLanes)
      run_warp(std::span(fibers).subspan(first).first<kLanes>());
    const auto waiting = std::ranges::count(fibers, State::kAtBarrier, &Fiber::state);
    if (waiting == 0) break;
    if (waiting < grid.threads) throw Fault("a thread is missing from its block's barrier");
    shared.pass_barrier();
    for (Fiber& fiber : fibers) fiber.state = State::kReady;
  }
  for (int i = 0; i < grid.threads; ++i) {
    if (fibers[i].thread.product_addresses != fibers[i - i % (4 * kLanes)].thread.product_addresses)
      throw Fault("the warps of a warpgroup differ in their wgmma");
  }
  last_barriers = fibers[0].barriers;
}

}  // namespace

Thread& this_thread() { return running->thread; }

void meet_warp(WarpInstruction instruction, void* operands) {
  running->instruction = instruction;
  running->operands = operands;
  pause(State::kAtWarp);
}

void barrier() {
  if (running->barriers++ != skipped_barrier) pause(State::kAtBarrier);
}

void skip_barrier(int number) { skipped_barrier = number; }
int barriers_met() { return last_barriers; }

void run_grid(const Target& target, const Grid& grid, const std::function<void()>& body) {
  if (grid.blocks < 1 || grid.blocks_y < 1 || grid.blocks_y > 65535 || grid.threads < 1 ||
      grid.threads > kMaxThreads || grid.threads % kLanes != 0 ||
      grid.shared_bytes > target.shared_bytes)
    throw Fault("the launch has a shape that the device cannot run");
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  kernel_body = &body;
  for (int y = 0; y < grid.blocks_y; ++y) {
    for (int x = 0; x < grid.blocks; ++x) run_block(grid, x, y);
  }
}

}  // namespace torchsmash::kernels::cuda::emulator
