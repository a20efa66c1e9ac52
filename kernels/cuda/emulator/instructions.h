// The emulator's side of ptx.h. Addresses in shared memory are integers. A pair is two
// half floats in a register, the first in its low half.
#pragma once

#include <bit>
#include <cstring>
#include <functional>
#include <span>

#include "kernels/cuda/emulator/halves.h"
#include "kernels/cuda/emulator/shared_memory.h"
#include "kernels/cuda/operands.h"

namespace torchsmash::kernels::cuda::emulator {

int thread_x();
int block_x();
int block_y();
inline int warp_x() { return thread_x() / kLanes; }
inline int shared_start() { return SharedMemory::kStart; }

/// Ends the launch with an error.
void stop(const char* cause);

/// The host's view of an access that is aligned and in range.
std::byte* global(const void* address, size_t bytes);
void read_shared(int from, void* to, int bytes);
void write_shared(int to, const void* from, int bytes);

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, global(from, sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
void store(void* to, T value) {
  std::memcpy(global(to, sizeof(T)), &value, sizeof(T));
}

template <typename T>
  requires(sizeof(T) % 4 == 0)
T load_shared(int from) {
  T value;
  read_shared(from, &value, sizeof(T));
  return value;
}

template <typename T>
  requires(sizeof(T) % 4 == 0)
void store_shared(int to, T value) {
  write_shared(to, &value, sizeof(T));
}

void barrier();

/// `cp.async`: fills 16 bytes of shared memory, with zeros unless `is_real`.
void copy_async(int to, const void* from, bool is_real = true);
void commit_copies();
void land_copies(size_t pending);

/// Until only this thread's newest `kPending` groups may be under way.
template <int kPending>
void wait_for_copies() {
  land_copies(kPending);
}

/// `cp.async.bulk.prefetch`, a hint for the L2 cache.
void prefetch(const void* from, int bytes);

/// `griddepcontrol`. A kernel that starts early may touch no global memory before it has waited.
void wait_for_earlier_kernels();
inline void let_next_kernel_start() {}

/// `ldmatrix.x4`: lane 8j + i names row i of matrix j, of which register j gets a pair.
Words<4> load_matrices(int row);

uint32_t ballot(bool vote);
inline int count_ones(uint32_t bits) { return std::popcount(bits); }
inline uint32_t and_xor(uint32_t a, uint32_t b, uint32_t c) { return (a & b) ^ c; }
inline uint32_t repeat_half(uint32_t pair, int half) {
  return (pair >> (16 * half) & 0xFFFFU) * 0x10001;
}

/// Of the low half.
template <Type kType>
float widen(uint32_t pair) {
  return from_half(pair, kType);
}

template <Type kType>
uint32_t make_pair(float low, float high) {
  return to_half(low, kType) | uint32_t{to_half(high, kType)} << 16U;
}

uint32_t fma_pair(Type type, uint32_t a, uint32_t b, uint32_t c);

template <Type kType>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  return fma_pair(kType, a, b, c);
}

struct MmaOperands {
  Type type;
  Sums& d;
  Words<4> a;
  Words<4> b;
  uint32_t places = 0;
  int selector = -1;  ///< Negative for a dense A.
};

void mma(MmaOperands operands);

/// `mma.m16n8k16`: D += A B.
template <Type kType>
void mma(Sums& d, const Words<4>& a, uint32_t b0, uint32_t b1) {
  mma({kType, d, a, {{b0, b1}}});
}

/// `mma.sp::ordered_metadata.m16n8k32`
template <Type kType, int kSelector>
  requires(kSelector == 0 || kSelector == 1)
void mma_sparse(Sums& d, const Words<4>& a, const Words<4>& b, uint32_t places) {
  mma({kType, d, a, b, places, kSelector});
}

inline constexpr bool kHasWarpgroups = true;

/// `fence.proxy.async`, without which `wgmma` need not see what this thread has written.
void show_writes_to_warpgroups();

/// `wgmma.fence`, which comes between computing operands and multiplying them.
void start_warpgroup();

template <size_t kCount>
void start_warpgroup(std::array<Words<4>, kCount>& /*operands*/) {
  start_warpgroup();
}

/// B has a row of 128 bytes for each input, from the address `b` on, with the swizzle of that size.
struct WarpgroupOperands {
  Type type;
  std::span<Sums> d;  ///< For each octet of inputs.
  Words<4> a;
  int b;
  uint32_t places = 0;
  int selector = -1;
};

void wgmma(const WarpgroupOperands& operands);

/// `wgmma.mma_async.m64nNk16`: each of four warps adds its A times their common B to its D, at some
/// time before its wait. A and D are laid out as for `mma`.
template <Type kType>
void wgmma(std::span<Sums> d, const Words<4>& a, int b) {
  wgmma({kType, d, a, b});
}

/// `wgmma.mma_async.sp.m64nNk32`
template <Type kType, int kSelector>
void wgmma_sparse(std::span<Sums> d, const Words<4>& a, int b, uint32_t places) {
  wgmma({kType, d, a, b, places, kSelector});
}

void commit_warpgroup();
void finish_products(size_t pending);

/// Until only the newest `kPending` groups may be under way.
template <int kPending>
void wait_for_warpgroup() {
  finish_products(kPending);
}

/// Until all are done, so that these sums may be read.
inline void finish_warpgroup(std::span<Sums> /*upper*/, std::span<Sums> /*lower*/) {
  finish_products(0);
}

void run_grid(const Target& target, const Grid& grid, const std::function<void()>& body);

template <typename... Arguments>
void launch(const Target& target, const Grid& grid, void (*kernel)(Arguments...),
            Arguments... arguments) {
  run_grid(target, grid, [&] { kernel(arguments...); });
}

}  // namespace torchsmash::kernels::cuda::emulator
