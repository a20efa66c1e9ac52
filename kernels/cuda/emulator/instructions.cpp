#include "kernels/cuda/emulator/instructions.h"

#include <utility>

#include "kernels/cuda/emulator/block.h"
#include "kernels/cuda/emulator/emulator.h"

namespace torchsmash::kernels::cuda::emulator {
namespace {

using Lanes = std::span<void* const, kLanes>;

template <typename Operands>
Operands& of_lane(Lanes lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

struct MatrixLoad {
  const Thread& thread;
  int row;
  Words<4> result = {};
};

void run_matrix_load(Lanes lanes) {
  for (int source = 0; source < kLanes; ++source) {
    const auto& named = of_lane<MatrixLoad>(lanes, source);
    if (named.row % 16 != 0) throw Fault("a row of ldmatrix is misaligned");
    for (int word = 0; word < 4; ++word) {
      auto& reader = of_lane<MatrixLoad>(lanes, 4 * (source % 8) + word);
      named.thread.shared->read(reader.thread.index, named.row + 4 * word,
                                &reader.result.at(source / 8), 4);
    }
  }
}

void run_ballot(Lanes lanes) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= of_lane<uint32_t>(lanes, lane) << lane;
  for (int lane = 0; lane < kLanes; ++lane) of_lane<uint32_t>(lanes, lane) = votes;
}

/// The column of a sparse A that the `stored` column of its 16 belongs to.
int spread(Lanes lanes, int selector, int row, int stored) {
  const int chunk = stored / 2;
  const uint32_t word =
      of_lane<MmaOperands>(lanes, 4 * (row & 7) + 2 * selector + (chunk >> 2)).places;
  const uint32_t nibble = word >> (16 * (row >> 3) + 4 * (chunk & 3)) & 0xFU;
  return 4 * chunk + static_cast<int>(nibble >> (2 * (stored % 2)) & 3U);
}

}  // namespace

// The specification leaves the order and the rounding of the sum open. This one is exact, and is
// rounded once.
void multiply_fragments(Lanes lanes) {
  const auto& first = of_lane<MmaOperands>(lanes, 0);
  std::array<std::array<double, 16>, 16> a = {};
  std::array<std::array<double, 8>, 32> b = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = of_lane<MmaOperands>(lanes, lane);
    if (own.type != first.type || own.selector != first.selector)
      throw Fault("a lane is missing from its warp's instruction");
    // It is not known whether the lanes that are not selected may hold anything.
    for (int shift = 0; own.selector >= 0 && shift < 32; shift += 4) {
      if ((own.places >> shift & 3U) >= (own.places >> (shift + 2) & 3U))
        throw Fault("mma.sp has illegal metadata");
    }
    const int g = lane >> 2;
    const int t = lane & 3;
    for (int r = 0; r < 4; ++r) {
      for (int e = 0; e < 2; ++e) {
        a[g + 8 * (r & 1)][2 * t + e + 8 * (r >> 1)] = from_half(own.a[r] >> (16 * e), own.type);
        b[2 * t + e + 8 * r][g] = from_half(own.b[r] >> (16 * e), own.type);
      }
    }
  }
  for (int m = 0; m < 16; ++m) {
    std::array<double, 8> sums = {};
    for (int i = 0; i < 16; ++i) {
      const int k = first.selector < 0 ? i : spread(lanes, first.selector, m, i);
      for (int n = 0; n < 8; ++n) sums[n] += a[m][i] * b[k][n];
    }
    for (int n = 0; n < 8; ++n) {
      float& d = of_lane<MmaOperands>(lanes, 4 * (m & 7) + (n >> 1)).d[2 * (m >> 3) + (n & 1)];
      d = static_cast<float>(d + sums[n]);
    }
  }
}

int thread_x() { return this_thread().index; }
int block_x() { return this_thread().block_x; }
int block_y() { return this_thread().block_y; }

void stop(const char* cause) { throw Fault(cause); }

std::byte* global(const void* address, size_t bytes) {
  if (!this_thread().has_waited)
    throw Fault("a kernel that starts early touches global memory before it has waited");
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0)
    throw Fault("an access of global memory is misaligned");
  return on_host(address, bytes);
}

void read_shared(int from, void* to, int bytes) {
  this_thread().shared->read(thread_x(), from, to, bytes);
}

void write_shared(int to, const void* from, int bytes) {
  this_thread().shared->write(thread_x(), to, from, bytes);
}

void prefetch(const void* from, int bytes) {
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0)
    throw Fault("a prefetch is misaligned");
  on_host(from, bytes);
}

void wait_for_earlier_kernels() { this_thread().has_waited = true; }

void copy_async(int to, const void* from, bool is_real) {
  AsyncCopy& copy = this_thread().uncommitted.emplace_back(AsyncCopy{to});
  if (is_real) std::memcpy(copy.bytes.data(), global(from, 16), 16);
  this_thread().shared->reserve(thread_x(), to, 16);
}

void commit_copies() {
  this_thread().committed.push_back(std::exchange(this_thread().uncommitted, {}));
}

void land_copies(size_t pending) {
  for (auto& groups = this_thread().committed; groups.size() > pending; groups.pop_front()) {
    for (const AsyncCopy& copy : groups.front())
      this_thread().shared->land(thread_x(), copy.to, copy.bytes.data(), 16);
  }
}

Words<4> load_matrices(int row) {
  MatrixLoad operands{this_thread(), row};
  meet_warp(run_matrix_load, &operands);
  return operands.result;
}

uint32_t ballot(bool vote) {
  uint32_t operand = vote ? 1 : 0;
  meet_warp(run_ballot, &operand);
  return operand;
}

uint32_t fma_pair(Type type, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  for (const uint32_t shift : {0U, 16U}) {
    const double product = double{from_half(a >> shift, type)} * from_half(b >> shift, type);
    result |= uint32_t{to_half(product + from_half(c >> shift, type), type)} << shift;
  }
  return result;
}

void mma(MmaOperands operands) { meet_warp(multiply_fragments, &operands); }

}  // namespace torchsmash::kernels::cuda::emulator
