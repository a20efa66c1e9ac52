// `wgmma`. A product reads B when it is issued, and again when its warp waits for it, so B must be
// safe for all the time between.
#include <utility>

#include "kernels/cuda/emulator/block.h"
#include "kernels/cuda/emulator/emulator.h"

namespace torchsmash::kernels::cuda::emulator {
namespace {

/// What a lane would hold of one octet of B for `mma`.
Words<4> fragment_of(const Thread& thread, const WarpgroupOperands& product, int octet) {
  const int lane = thread.index % kLanes;
  Words<4> b = {};
  for (int r = 0; r < (product.selector < 0 ? 2 : 4); ++r) {
    const int plain = product.b + 128 * (8 * octet + lane / 4) + 16 * r + 4 * (lane % 4);
    thread.shared->read_for_warpgroup(thread.index, plain ^ (plain >> 3 & 0x70), b[r]);
  }
  return b;
}

struct Finishing {
  const Thread& thread;
  const WarpgroupOperands& product;
};

void run_product(std::span<void* const, kLanes> lanes) {
  std::vector<MmaOperands> fragments;
  fragments.reserve(kLanes);
  std::array<void*, kLanes> addresses = {};
  for (int octet = 0; octet < std::ssize(static_cast<Finishing*>(lanes[0])->product.d); ++octet) {
    fragments.clear();
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto& [thread, product] = *static_cast<Finishing*>(lanes[lane]);
      addresses.at(lane) = &fragments.emplace_back(
          MmaOperands{product.type, product.d[octet], product.a,
                      fragment_of(thread, product, octet), product.places, product.selector});
    }
    multiply_fragments(addresses);
  }
}

}  // namespace

void show_writes_to_warpgroups() { this_thread().shared->fence(thread_x()); }

void start_warpgroup() { this_thread().has_started_products = true; }

void wgmma(const WarpgroupOperands& operands) {
  Thread& thread = this_thread();
  if (!thread.has_started_products) throw Fault("wgmma has no fence before it");
  const int row_bytes = operands.selector < 0 ? 32 : 64;
  if (operands.b % 1024 >= 128 || operands.b % row_bytes != 0)
    throw Fault("the operand B of wgmma is misaligned");
  for (int octet = 0; octet < std::ssize(operands.d); ++octet) fragment_of(thread, operands, octet);
  thread.uncommitted_products.push_back(operands);
  thread.product_addresses.push_back(operands.b);
}

void commit_warpgroup() {
  Thread& thread = this_thread();
  thread.committed_products.push_back(std::exchange(thread.uncommitted_products, {}));
  thread.has_started_products = false;
}

void finish_products(size_t pending) {
  for (auto& groups = this_thread().committed_products; groups.size() > pending;
       groups.pop_front()) {
    for (const WarpgroupOperands& product : groups.front()) {
      Finishing finishing{this_thread(), product};
      meet_warp(run_product, &finishing);
    }
  }
}

}  // namespace torchsmash::kernels::cuda::emulator
