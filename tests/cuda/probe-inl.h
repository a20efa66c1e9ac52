// Runs each instruction of ptx.h once, in four warps, on operands made from random words.
#pragma once

#include "kernels/cuda/ptx.h"
#include "tests/cuda/device.h"

namespace torchsmash::kernels::cuda::testing {
namespace {

struct Recorder {
  uint32_t* next;

  template <typename T>
  TORCHSMASH_DEVICE void add(T value) {
    ptx::store(next++, value);
  }

  template <typename T>
  TORCHSMASH_DEVICE void add_four(const T& values) {
    for (int i = 0; i < 4; ++i) add(values[i]);
  }
};

/// With small integers, a sum is the same in any order.
TORCHSMASH_DEVICE float small(uint32_t bits) { return static_cast<float>(bits % 16) - 8; }

/// Records one number for each product: its sums, each with a factor of its own.
template <Type kType>
TORCHSMASH_DEVICE void probe_warpgroup(const std::array<uint32_t, kProbeInputs>& in,
                                       const Words<4>& a, uint32_t places, Recorder& out) {
  const int panel = ptx::shared_start();
  ptx::barrier();
  for (int i = 0; i < kProbeInputs; ++i)
    ptx::store_shared(panel + 4 * (kProbeInputs * ptx::thread_x() + i),
                      ptx::make_pair<kType>(small(in[i] >> 20U), small(in[i] >> 24U)));
  ptx::show_writes_to_warpgroups();
  ptx::barrier();
  std::array<std::array<Sums, 8>, 2> d = {};
  std::array<Words<4>, 1> operands = {a};
  ptx::start_warpgroup(operands);
  ptx::wgmma<kType>(d[0], operands[0], panel + 96);
  ptx::wgmma_sparse<kType, 0>(d[1], operands[0], panel, places);
  ptx::wgmma_sparse<kType, 1>(d[1], operands[0], panel + 64, places);
  ptx::commit_warpgroup();
  ptx::finish_warpgroup(d[0], d[1]);
  for (const auto& sums : d) {
    uint32_t digest = 0;
    for (int i = 0; i < 32; ++i) digest = 31 * digest + static_cast<int>(sums[i / 4][i % 4]);
    out.add(digest);
  }
}

template <Type kType>
TORCHSMASH_DEVICE void probe_type(const std::array<uint32_t, kProbeInputs>& in, bool is_hopper,
                                  Recorder& out) {
  const auto fraction = [](uint32_t bits) {
    return static_cast<float>(static_cast<int>(bits >> 8U) - (1 << 23)) / (1 << 20);
  };
  const auto pair = [&](int i) {
    return ptx::make_pair<kType>(fraction(in[i]), fraction(in[i + 1]));
  };
  out.add(pair(0));
  out.add(ptx::widen<kType>(pair(2)));
  out.add(ptx::fma_pair<kType>(pair(4), pair(6), pair(8)));
  Words<4> a;
  Words<4> b;
  Sums c;
  for (int i = 0; i < 4; ++i) {
    a[i] = ptx::make_pair<kType>(small(in[i]), small(in[i] >> 4U));
    b[i] = ptx::make_pair<kType>(small(in[i] >> 8U), small(in[i] >> 12U));
    c[i] = small(in[i] >> 16U);
  }
  uint32_t places = 0;
  for (int i = 0; i < 8; ++i) places |= (0xEDC984U >> (4 * (in[8 + i] % 6)) & 0xFU) << (4 * i);
  std::array<Sums, 3> d = {c, c, c};
  ptx::mma<kType>(d[0], a, b[0], b[1]);
  ptx::mma_sparse<kType, 0>(d[1], a, b, places);
  ptx::mma_sparse<kType, 1>(d[2], a, b, places);
  for (const Sums& sums : d) out.add_four(sums);
  if (ptx::kHasWarpgroups && is_hopper) probe_warpgroup<kType>(in, a, places, out);
}

TORCHSMASH_KERNEL void probe(const uint32_t* inputs, uint32_t* outputs, bool is_hopper) {
  const int thread = ptx::thread_x();
  const int shared = ptx::shared_start();
  std::array<uint32_t, kProbeInputs> in;
  for (int i = 0; i < kProbeInputs; ++i)
    in[i] = ptx::load<uint32_t>(inputs + kProbeInputs * thread + i);
  Recorder out{outputs + kProbeOutputs * thread};
  out.add(ptx::and_xor(in[0], ptx::repeat_half(in[1], 0), ptx::repeat_half(in[2], 1)));
  out.add(ptx::ballot(in[3] % 2 == 0));
  out.add(ptx::count_ones(in[4]) + 64 * ptx::warp_x());
  ptx::copy_async(shared + 16 * thread, inputs + kProbeInputs * thread, thread % 5 != 0);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::barrier();
  out.add_four(ptx::load_shared<Words<4>>(shared + 16 * (kProbeThreads - 1 - thread)));
  out.add_four(ptx::load_matrices(shared + 16 * (7 * thread % kProbeThreads)));
  probe_type<Type::kF16>(in, is_hopper, out);
  probe_type<Type::kBf16>(in, is_hopper, out);
}

inline void launch_probe(const Target& target, const uint32_t* inputs, uint32_t* outputs) {
  ptx::launch(target, {.threads = kProbeThreads, .shared_bytes = 4 * kProbeInputs * kProbeThreads},
              probe, inputs, outputs, target.is_hopper);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda::testing
