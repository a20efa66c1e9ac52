// Runs each instruction of ptx.h once, in one warp, on operands made from random words.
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

template <Type kType>
TORCHSMASH_DEVICE void probe_type(const std::array<uint32_t, kProbeInputs>& in, Recorder& out) {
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
}

TORCHSMASH_KERNEL void probe(const uint32_t* inputs, uint32_t* outputs) {
  const int lane = ptx::thread_x();
  std::array<uint32_t, kProbeInputs> in;
  for (int i = 0; i < kProbeInputs; ++i)
    in[i] = ptx::load<uint32_t>(inputs + kProbeInputs * lane + i);
  Recorder out{outputs + kProbeOutputs * lane};
  out.add(ptx::and_or(in[0], in[1], in[2]));
  out.add(ptx::ballot(in[3] % 2 == 0));
  out.add(ptx::count_ones(in[4]));
  ptx::copy_async(16 * lane, inputs + kProbeInputs * lane, lane % 5 == 0 ? 0 : 16);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::barrier();
  out.add_four(ptx::load_shared<Words<4>>(16 * (kLanes - 1 - lane)));
  out.add_four(ptx::load_matrices(16 * (7 * lane % kLanes)));
  probe_type<Type::kF16>(in, out);
  probe_type<Type::kBf16>(in, out);
}

inline void launch_probe(const Target& target, const uint32_t* inputs, uint32_t* outputs) {
  ptx::launch(target, {.threads = kLanes, .shared_bytes = 16 * kLanes}, probe, inputs, outputs);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda::testing
