// Dequantizes any rows of any weight, with a block for each.
#pragma once

#include "kernels/cuda/expand-inl.h"
#include "kernels/cuda/stored-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

TORCHSMASH_DEVICE int row_of_block(const Lookup& lookup, int rows) {
  if (lookup.indices == nullptr) return lookup.first + ptx::block_x();
  const auto index = ptx::load<int64_t>(lookup.indices + ptx::block_x());
  if (index < 0 || index >= rows) ptx::stop("an index is out of range for a packed table");
  return static_cast<int>(index);
}

TORCHSMASH_KERNEL void decode_stored(StoredWeight weight, Lookup lookup) {
  const StoredRow row(weight, row_of_block(lookup, weight.rows));
  const int lane = ptx::thread_x() % kLanes;
  int stored_before = 0;
  for (int first = 0; first < weight.columns; first += kThreads) {
    const int column = first + ptx::thread_x();
    int slot = -1;
    if (weight.bitmask == nullptr) {
      slot = row.slot_of(column);
    } else {
      // Each warp counts the others' bits too, which saves a barrier.
      for (int start = first; start < first + kThreads; start += kLanes) {
        const uint32_t bits = ptx::ballot(row.is_in_bitmask(start + lane));
        if (start + lane == column && (bits >> lane & 1U) != 0)
          slot = stored_before + ptx::count_ones(bits & ((1U << lane) - 1));
        stored_before += ptx::count_ones(bits);
      }
    }
    if (column < weight.columns)
      store_float(lookup.out, int64_t{ptx::block_x()} * weight.columns + column,
                  row.value(column, slot));
  }
}

/// The four weights from `column` on, which is a multiple of four.
template <Format kFormat>
TORCHSMASH_DEVICE Quad decode_run(const TiledWeight& weight, int row, int column) {
  constexpr TileShape kShape(kFormat);
  constexpr uint32_t kMask = (1U << kShape.bits) - 1;
  const TileLayout& layout = weight.layout;
  const std::byte* const tile =
      weight.data + layout.tile_at(row / kBandRows, column / kShape.columns);
  const int slab = column % kShape.columns / kSlabColumns;
  float scale = 1;
  float offset = 0;
  auto zero = static_cast<float>(layout.fixed_zero);
  if constexpr (kShape.bits <= 8) {
    const Floats group{weight.data + layout.scales_at(row / kBandRows, column / kShape.columns) +
                           layout.group_at(slab) + scale_at(row),
                       Type::kF16};
    scale = load_float(group, 0);
    if (layout.zero == Zero::kPoints)
      zero = static_cast<float>(ptx::load<uint16_t>(address_of(group, kBandRows)) & kMask);
    if (layout.zero == Zero::kOffsets) offset = load_float(group, kBandRows);
  }
  const auto value = [&](int index) {  // Among the row's cells in the slab.
    const int operand = (2 * slab + row / 16 % 2) * kShape.depth + index / 16;
    const int bit = (4 * operand + 2 * (index / 8 % 2) + row / 8 % 2) * kShape.bits;
    const auto half = [&](int word) -> uint32_t {
      return ptx::load<uint16_t>(tile + word_at(4 * (row % 8) + index % 8 / 2, word) +
                                 2 * (index % 2));
    };
    const bool goes_on = 16 % kShape.bits != 0 && bit % 16 + kShape.bits > 16;
    const uint32_t cell =
        (half(bit / 16) | (goes_on ? half(bit / 16 + 1) << 16U : 0)) >> (bit % 16) & kMask;
    return kShape.bits == 16 ? widen(cell, layout.value_type)
                             : (static_cast<float>(cell) - zero) * scale + offset;
  };
  const int run = column % kSlabColumns / 4;
  if constexpr (!kShape.is_sparse)
    return {{value(4 * run), value(4 * run + 1), value(4 * run + 2), value(4 * run + 3)}};
  const int lane = 4 * (row % 8) + 2 * (row / 16 % 2) + run / 4;
  const uint32_t places =
      ptx::load<uint32_t>(tile + kShape.value_bytes + 4 * (lane * kShape.slabs + slab)) >>
      (16 * (row / 8 % 2) + 4 * (run % 4));
  const float low = value(2 * run);
  const float high = value(2 * run + 1);
  const auto at = [&](uint32_t place) {
    return (places & 3U) == place ? low : (places >> 2U & 3U) == place ? high : 0;
  };
  return {{at(0), at(1), at(2), at(3)}};
}

template <Format kFormat>
TORCHSMASH_KERNEL void decode_tiled(TiledWeight weight, Lookup lookup) {
  weight.layout.format = kFormat;  // For the compiler to know.
  const int row = row_of_block(lookup, weight.layout.rows);
  const int columns = weight.layout.columns;
  const Floats out = from_index(lookup.out, int64_t{ptx::block_x()} * columns);
  for (int column = 4 * ptx::thread_x(); column < columns; column += 4 * kThreads)
    store_quad(out, column, columns, decode_run<kFormat>(weight, row, column));
}

inline void launch_decode_stored(const Target& target, const StoredWeight& weight,
                                 const Lookup& lookup) {
  if (lookup.count > 0)
    ptx::launch(target, {.blocks = lookup.count}, decode_stored, weight, lookup);
}

inline void launch_decode_tiled(const Target& target, const TiledWeight& weight,
                                const Lookup& lookup) {
  if (lookup.count == 0) return;
  with_format(weight.layout.format, [&]<Format kFormat>() {
    if (can_expand(weight.layout, lookup)) return launch_expand<kFormat>(target, weight, lookup);
    ptx::launch(target, {.blocks = lookup.count}, decode_tiled<kFormat>, weight, lookup);
  });
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
