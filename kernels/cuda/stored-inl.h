// Reads a weight in its stored form.
#pragma once

#include "kernels/cpu/trellis.h"
#include "kernels/cuda/floats-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// A field of up to 8 bits, which may cross into the next byte.
TORCHSMASH_DEVICE int load_bits(const uint8_t* bytes, int index, int bits) {
  const int64_t first = int64_t{index} * bits;
  const auto shift = static_cast<int>(first & 7);
  int both = ptx::load<uint8_t>(bytes + (first >> 3));
  if (shift + bits > 8) both |= ptx::load<uint8_t>(bytes + (first >> 3) + 1) << 8;
  return both >> shift & ((1 << bits) - 1);
}

constexpr int64_t bytes_for(int64_t count, int bits) { return (count * bits + 7) / 8; }

class StoredRow {
 public:
  TORCHSMASH_DEVICE StoredRow(const StoredWeight& weight, int row)
      : w_(weight),
        row_(row),
        groups_(weight.bits > 8 ? 0 : ceil_div(weight.columns, weight.group_size)),
        slots_(weight.run == 0 ? weight.columns
                               : ceil_div(weight.columns, weight.run) * weight.kept),
        place_bits_(ptx::count_ones(weight.run - 1)),
        values_(static_cast<uint8_t*>(weight.values.data) +
                (weight.bitmask != nullptr ? ptx::load<int64_t>(weight.row_starts + row)
                                           : row * bytes_for(slots_, weight.bits))) {}

  TORCHSMASH_DEVICE int groups() const { return groups_; }

  /// The number of stored cells, unless there is a bitmask.
  TORCHSMASH_DEVICE int slots() const { return slots_; }

  TORCHSMASH_DEVICE bool is_in_bitmask(int column) const {
    return column < w_.columns &&
           load_bits(w_.bitmask + row_ * bytes_for(w_.columns, 1), column, 1) == 1;
  }

  /// Within its run.
  TORCHSMASH_DEVICE int place_of(int slot) const {
    return load_bits(w_.positions + row_ * bytes_for(slots_, place_bits_), slot, place_bits_);
  }

  /// Negative for a hole. Not for a bitmask.
  TORCHSMASH_DEVICE int slot_of(int column) const {
    if (column >= w_.columns) return -1;
    if (w_.run == 0) return column;
    const int first = (column >> place_bits_) * w_.kept;
    for (int slot = first; slot < first + w_.kept; ++slot) {
      if (place_of(slot) == (column & (w_.run - 1))) return slot;
    }
    return -1;
  }

  /// A code, or the bits of a half float.
  TORCHSMASH_DEVICE int cell(int slot) const {
    return w_.bits == 16 ? ptx::load<uint16_t>(values_ + 2 * slot)
                         : load_bits(values_, slot, w_.bits);
  }

  TORCHSMASH_DEVICE float scale(int group) const {
    return load_float(w_.scales, row_ * groups_ + group);
  }

  TORCHSMASH_DEVICE float offset(int group) const {
    return w_.offsets.data == nullptr ? 0 : load_float(w_.offsets, row_ * groups_ + group);
  }

  TORCHSMASH_DEVICE int zero_code(int group) const {
    if (w_.zero_points == nullptr) return w_.offsets.data == nullptr ? 1 << (w_.bits - 1) : 0;
    return load_bits(w_.zero_points + row_ * bytes_for(groups_, w_.bits), group, w_.bits);
  }

  TORCHSMASH_DEVICE float value(int column, int slot) const {
    if (slot < 0) return 0;
    if (w_.bits > 8) return load_float({values_, w_.values.type}, slot);
    const int group = column / w_.group_size;
    if (w_.is_trellis) return trellis_level(slot) * scale(group);
    const float level = w_.codebook != nullptr ? ptx::load<float>(w_.codebook + cell(slot))
                                               : static_cast<float>(cell(slot) - zero_code(group));
    return level * scale(group) + offset(group);
  }

 private:
  TORCHSMASH_DEVICE float trellis_level(int column) const {
    const int mixed = cell(column) ^ cell_above(column, trellis_lag(w_.bits));
    const float sum =
        ptx::load<float>(w_.codebook + mixed % 16) +
        ptx::load<float>(w_.codebook + trellis_entries(w_.bits) + cell_above(column, 1) % 16);
    return mixed < 16 ? sum : -1 - sum;
  }

  TORCHSMASH_DEVICE int cell_above(int column, int lag) const {
    if (row_ % kTrellisRows < lag) return 0;
    return load_bits(values_ - lag * bytes_for(slots_, w_.bits), column, w_.bits);
  }

  const StoredWeight& w_;
  int64_t row_;
  int groups_;
  int slots_;
  int place_bits_;
  uint8_t* values_;
};

}  // namespace
}  // namespace torchsmash::kernels::cuda
