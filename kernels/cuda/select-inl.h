// Prunes to 2:4.
#pragma once

#include <limits>

#include "kernels/cuda/floats-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// Writes the run's mask and values, and returns its two places in four bits.
TORCHSMASH_DEVICE int select_in_run(const Selection& s, int64_t row, int run) {
  const int length = s.columns - 4 * run;
  const int64_t first = row * s.columns + 4 * run;
  Sums values;
  Sums scores;
  TORCHSMASH_UNROLL
  for (int i = 0; i < 4; ++i) {
    values[i] = i < length ? load_float(s.weight, first + i) : 0;
    // NaN counts as largest, as it would leave the four without an order.
    scores[i] = i >= length      ? -1
                : values[i] < 0  ? -values[i]
                : values[i] >= 0 ? values[i]
                                 : std::numeric_limits<float>::infinity();
  }
  int places = 0;
  int found = 0;
  TORCHSMASH_UNROLL
  for (int i = 0; i < 4; ++i) {
    int beaten = 0;
    TORCHSMASH_UNROLL
    for (int j = 0; j < 4; ++j) beaten += j < i ? scores[j] <= scores[i] : scores[j] < scores[i];
    if (s.kept != nullptr && i < length) ptx::store<uint8_t>(s.kept + first + i, beaten >= 2);
    if (beaten < 2) continue;
    if (s.values != nullptr)
      store_float({s.values, s.weight.type}, 2 * (row * ceil_div(s.columns, 4) + run) + found,
                  values[i]);
    places |= i << (2 * found++);
  }
  return places;
}

/// A block for each row, and a thread for each byte of positions.
TORCHSMASH_KERNEL void select_2of4(Selection s) {
  const int64_t row = ptx::block_x();
  const int bytes = ceil_div(s.columns, 8);
  for (int i = ptx::thread_x(); i < bytes; i += kThreads) {
    int places = select_in_run(s, row, 2 * i);
    if (8 * i + 4 < s.columns) places |= select_in_run(s, row, 2 * i + 1) << 4;
    if (s.positions != nullptr)
      ptx::store(s.positions + row * bytes + i, static_cast<uint8_t>(places));
  }
}

inline void launch_select(const Target& target, const Selection& selection) {
  if (selection.rows > 0) ptx::launch(target, {.blocks = selection.rows}, select_2of4, selection);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
