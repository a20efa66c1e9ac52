// Repacks a stored weight into tiles.
#pragma once

#include "kernels/cuda/stored-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// Holes and padding read as zero. `index` is a column, or in sparse tiles a slot.
TORCHSMASH_DEVICE uint32_t cell_for_tile(const StoredWeight& from, bool is_sparse, int row,
                                         int index) {
  if (row >= from.rows) return 0;
  const StoredRow stored(from, row);
  const int slot = !is_sparse ? stored.slot_of(index) : index < stored.slots() ? index : -1;
  if (slot >= 0) return stored.cell(slot);
  if (from.bits > 8) return 0;
  return stored.zero_code(
      std::min((is_sparse ? 2 * index : index) / from.group_size, stored.groups() - 1));
}

/// An operand of `mma` is four registers, each with a pair of cells from one row.
TORCHSMASH_DEVICE uint32_t value_word(const StoredWeight& from, const TileShape& shape, int band,
                                      int tile, int lane, int word) {
  uint32_t bits = 0;
  for (int pair = 16 * word / shape.bits; pair * shape.bits < 16 * (word + 1); ++pair) {
    const int operand = pair / 4;
    const int r = pair % 4;
    const int slab = tile * shape.slabs + operand / (2 * shape.depth);
    const int row = band * kBandRows + 16 * (operand / shape.depth % 2) + 8 * (r % 2) + lane / 4;
    const int index =
        16 * (slab * shape.depth + operand % shape.depth) + 8 * (r / 2) + 2 * (lane % 4);
    for (int half = 0; half < 2; ++half) {
      // A cell may start in the word before this one, or end in the next.
      const uint32_t cell = cell_for_tile(from, shape.is_sparse, row, index + half);
      bits |= cell << (pair * shape.bits - 16 * (word - 1)) >> 16U << (16 * half);
    }
  }
  return bits;
}

/// In each quad of lanes, the first two serve a band's upper 16 rows, and the others its lower.
TORCHSMASH_DEVICE uint32_t places_word(const StoredWeight& from, int band, int slab, int lane) {
  uint32_t bits = 0;
  for (int i = 0; i < 16; ++i) {
    const int row = band * kBandRows + 16 * (lane / 2 % 2) + 8 * (i / 8) + lane / 4;
    const int slot = 16 * slab + 8 * (lane % 2) + i % 8;
    // Padding too must name two rising places.
    const bool is_real = row < from.rows && slot < 2 * ceil_div(from.columns, 4);
    bits |= static_cast<uint32_t>(is_real ? StoredRow(from, row).place_of(slot) : i % 2) << (2 * i);
  }
  return bits;
}

/// A block for each tile.
TORCHSMASH_KERNEL void tile_values(StoredWeight from, TiledWeight to) {
  const TileShape shape = to.layout.shape();
  const int band = ptx::block_x() / to.layout.tiles_across();
  const int tile = ptx::block_x() % to.layout.tiles_across();
  const int lane = ptx::thread_x() % kLanes;
  const int warp = ptx::thread_x() / kLanes;
  std::byte* const out = to.data + to.layout.tile_at(band, tile);
  for (int word = warp; word < shape.words; word += kThreads / kLanes)
    ptx::store(out + word_at(lane, word), value_word(from, shape, band, tile, lane, word));
  if (shape.is_sparse && warp < shape.slabs)
    ptx::store(out + shape.value_bytes + 4 * (lane * shape.slabs + warp),
               places_word(from, band, tile * shape.slabs + warp, lane));
}

/// A block for each band.
TORCHSMASH_KERNEL void tile_scales(StoredWeight from, TiledWeight to) {
  const int row = ptx::block_x() * kBandRows + ptx::thread_x() % kBandRows;
  const StoredRow stored(from, std::min(row, from.rows - 1));
  const TileLayout& layout = to.layout;
  const int width = layout.shape().columns / layout.groups_in_tile;
  for (int i = ptx::thread_x() / kBandRows; i < layout.groups(); i += kThreads / kBandRows) {
    const Floats out{to.data + layout.scales_at(ptx::block_x(), 0) +
                         int64_t{i} * layout.group_bytes() + scale_at(row),
                     Type::kF16};
    const int group = i * width / from.group_size;
    const bool is_real = row < from.rows && group < stored.groups();
    store_float(out, 0, is_real ? stored.scale(group) : 0);
    if (layout.zero == Zero::kOffsets)
      store_float(out, kBandRows, is_real ? stored.offset(group) : 0);
    if (layout.zero == Zero::kPoints)
      ptx::store<uint16_t>(
          address_of(out, kBandRows),
          is_real ? stored_point(stored.zero_code(group), layout.shape().bits) : 0);
  }
}

inline void launch_tile(const Target& target, const StoredWeight& from, const TiledWeight& to) {
  ptx::launch(target, {.blocks = to.layout.bands() * to.layout.tiles_across()}, tile_values, from,
              to);
  if (to.layout.groups() > 0)
    ptx::launch(target, {.blocks = to.layout.bands()}, tile_scales, from, to);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
