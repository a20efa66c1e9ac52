// The host model's side of ptx.h. Addresses in shared memory are offsets in bytes. A pair is two
// half floats in a register, the first in its low half.
#pragma once

#include <bit>
#include <cstring>
#include <functional>

#include "kernels/cuda/host_model/halves.h"
#include "kernels/cuda/operands.h"

namespace torchsmash::kernels::cuda::host_model {

int thread_x();
int block_x();
int block_y();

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

/// `cp.async`: fills 16 bytes of shared memory, with zeros after the first `bytes`.
void copy_async(int to, const void* from, int bytes = 16);
void commit_copies();
void land_copies(size_t pending);

/// Until only this thread's newest `kPending` groups may be under way.
template <int kPending>
void wait_for_copies() {
  land_copies(kPending);
}

/// `ldmatrix.x4`: lane 8j + i names row i of matrix j, of which register j gets a pair.
Words<4> load_matrices(int row);

uint32_t ballot(bool vote);
inline int count_ones(uint32_t bits) { return std::popcount(bits); }
inline uint32_t and_or(uint32_t a, uint32_t b, uint32_t c) { return (a & b) | c; }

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

void run_grid(const Target& target, const Grid& grid, const std::function<void()>& body);

template <typename... Arguments>
void launch(const Target& target, const Grid& grid, void (*kernel)(Arguments...),
            Arguments... arguments) {
  run_grid(target, grid, [&] { kernel(arguments...); });
}

}  // namespace torchsmash::kernels::cuda::host_model
