// Turns the warps' sums into a product's outputs. Sums over slices, and then over splits, are taken
// in a fixed order, so results repeat.
#pragma once

#include "kernels/cuda/feed-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// A warp's sums, for the upper and the lower 16 rows of its band.
template <int kOctets>
using BandSums = std::array<std::array<Sums, kOctets>, 2>;

template <int kOctets>
TORCHSMASH_DEVICE void share_sums(const Schedule& schedule, const Share& share,
                                  const BandSums<kOctets>& sums) {
  const int width = schedule.sums_width();
  const int first = (share.slice * 8 * kOctets + 2 * (share.lane % 4)) * width +
                    share.band * kBandRows + share.lane / 4;
  TORCHSMASH_UNROLL
  for (int i = 0; i < 8 * kOctets; ++i)
    ptx::store_shared(share.shared + 4 * (first + (i / 8 * 8 + i % 2) * width + i % 8 / 2 * 8),
                      sums[i / 4 % 2][i / 8][i % 4]);
}

/// Each thread takes four neighbouring outputs of several inputs.
TORCHSMASH_DEVICE void write_outputs(const Launch& launch, const Share& share) {
  const Product& p = launch.product;
  const int outputs = p.end - p.begin;
  const int row = 4 * ptx::thread_x() & (p.schedule.bands * kBandRows - 1);
  const int output = share.first_band * kBandRows + row - p.begin;
  const bool is_last = p.schedule.splits == 1;
  Quad bias = {};
  TORCHSMASH_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (is_last && p.bias.data != nullptr && output + i >= 0 && output + i < outputs)
      bias[i] = load_float(p.bias, output + i);
  }
  const Floats out =
      is_last ? p.y : Floats{p.partials + int64_t{ptx::block_y()} * p.inputs * outputs};
  const int inputs = std::min(p.schedule.inputs(), p.inputs - share.first_input);
  TORCHSMASH_ROLLED
  for (int input = ptx::thread_x() * launch.slices / 64; input < inputs;
       input += 4 * launch.slices) {
    Quad sums = bias;
    for (int slice = 0; slice < launch.slices; ++slice) {
      const auto part = ptx::load_shared<Quad>(
          share.shared +
          4 * ((slice * p.schedule.inputs() + input) * p.schedule.sums_width() + row));
      TORCHSMASH_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    }
    store_quad(from_index(out, int64_t{share.first_input + input} * outputs), output, outputs,
               sums);
  }
}

TORCHSMASH_KERNEL void add_splits(Product p) {
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  const int outputs = p.end - p.begin;
  const int output = ptx::block_x() * kThreads + ptx::thread_x();
  if (output >= outputs) return;
  const int64_t index = int64_t{ptx::block_y()} * outputs + output;
  float sum = p.bias.data == nullptr ? 0 : load_float(p.bias, output);
  for (int64_t split = 0; split < p.schedule.splits; ++split)
    sum += ptx::load<float>(p.partials + split * p.inputs * outputs + index);
  store_float(p.y, index, sum);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
