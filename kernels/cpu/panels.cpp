#include "kernels/cpu/panels.h"

#include <hwy/base.h>

#include <bit>
#include <cstring>
#include <optional>
#include <span>

#include "kernels/cpu/trellis_words.h"

namespace torchsmash::kernels {
namespace {

struct Block {
  int64_t index = 0;
  int64_t group = 0;
  int64_t column = 0;  ///< Its first, not counting any padding before it.
  int64_t count = 0;   ///< Its columns that are no padding.
};

template <typename Visit>
void for_each_block(const PanelLayout& layout, const Visit& visit) {
  const int64_t size = layout.block();
  for (Block block; block.column < layout.columns; ++block.group) {
    const int64_t end = block.column + layout.group_length(block.group);
    for (; block.column < end; block.column += block.count, ++block.index) {
      block.count = std::min(size, end - block.column);
      visit(block);
    }
  }
}

/// Calls `visit(column, mask)` with the mask of each column in a row's panel.
template <typename Visit>
void for_each_mask(const Panels& panels, int64_t row, const Visit& visit) {
  uint32_t* const masks = panels.masks(row / kPanelRows);
  const int64_t size = panels.layout.block();
  for_each_block(panels.layout, [&](const Block& block) {
    for (int64_t i = 0; i < block.count; ++i)
      visit(block.column + i, masks[block.index * size + i]);
  });
}

/// The bits of two places in a run of four, which include those of `used`.
unsigned two_places(unsigned used) {
  while (std::popcount(used) < 2) used |= used + 1;
  return used;
}

/// The word of a row's places in a block of 2:4 floats.
uint32_t& float_places(const Panels& panels, int64_t row, int64_t block) {
  const PanelLayout& layout = panels.layout;
  std::byte* const end =
      panels.data + row / kPanelRows * layout.panel_bytes() + (block + 1) * layout.block_bytes();
  return reinterpret_cast<uint32_t*>(end - kWordBytes)[row % kPanelRows];
}

void choose_float_places(const Panels& panels, int64_t row, const uint8_t* cells) {
  const int64_t size = panels.layout.float_bytes();
  for_each_block(panels.layout, [&](const Block& block) {
    uint32_t nonzero = 0;
    for (int64_t byte = 0; byte < block.count * size; ++byte)
      nonzero |= (cells[block.column * size + byte] != 0 ? 1U : 0U) << (byte >> (size / 2));
    uint32_t places = 0;
    for (int run = 0; run < kLongBlock / 4; ++run) {
      const unsigned used = two_places((nonzero >> (4 * run)) & 15U);
      places |=
          static_cast<uint32_t>(std::countr_zero(used) + 4 * std::countr_zero(used & (used - 1)))
          << (4 * run);
    }
    float_places(panels, row, block.index) = places;
  });
}

/// Calls `visit(column, cell)` for each float that a row holds.
template <typename Visit>
void for_each_float(const Panels& panels, int64_t row, const Visit& visit) {
  const PanelLayout& layout = panels.layout;
  const int64_t size = layout.float_bytes();
  if (layout.is_squeezed()) {
    const uint32_t bit = 1U << (row % kPanelRows);
    std::byte* cells = panels.data + panels.index()[row / kPanelRows] * size;
    for_each_mask(panels, row, [&](int64_t column, uint32_t mask) {
      if ((mask & bit) != 0) visit(column, cells + std::popcount(mask & (bit - 1)) * size);
      cells += std::popcount(mask) * size;
    });
    return;
  }
  if (layout.order == Order::kTwoOfFour) {
    std::byte* const cells =
        panels.data + row / kPanelRows * layout.panel_bytes() + row % kPanelRows * size;
    for_each_block(layout, [&](const Block& block) {
      const uint32_t places = float_places(panels, row, block.index);
      for (int64_t i = 0; i < kLongBlock / 2; ++i) {
        const int64_t column = i / 2 * 4 + ((places >> (2 * i)) & 3U);
        if (column < block.count)
          visit(block.column + column,
                cells + block.index * layout.block_bytes() + i * kPanelRows * size);
      }
    });
    return;
  }
  const int64_t stride = layout.is_by_row()      ? size
                         : layout.is_by_column() ? layout.column_bytes()
                                                 : kPanelRows * size;
  const int64_t first = layout.is_by_row() ? row * layout.row_bytes()
                        : layout.is_by_column()
                            ? row * size
                            : row / kPanelRows * layout.panel_bytes() + row % kPanelRows * size;
  std::byte* const cells = panels.data + first;
  for (int64_t column = 0, columns = layout.columns; column < columns; ++column)
    visit(column, cells + column * stride);
}

void copy_float(void* to, const void* from, int64_t size) {
  // A size that the compiler knows makes each a single move.
  if (size == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, 2);
  }
}

float load_float(Cell type, const void* cell) {
  if (type == Cell::kFloat32) return *static_cast<const float*>(cell);
  return type == Cell::kFloat16 ? hwy::F32FromF16Mem(cell) : hwy::F32FromBF16Mem(cell);
}

float load_group(const PanelLayout& layout, const std::byte* array, int64_t index) {
  if (layout.float32_scales) return reinterpret_cast<const float*>(array)[index];
  return hwy::F32FromF16Mem(array + 2 * index);
}

/// The codes of one row, a block at a time.
class RowCodes {
 public:
  RowCodes(const Panels& panels, int64_t row)
      : layout_(panels.layout),
        shifts_(panels.shifts()),
        scale_index_(layout_.scale_index(row)),
        size_(layout_.block()) {
    if (layout_.is_by_column()) {
      const int64_t line_rows = 8 * kLineBytes / layout_.bits;
      const int64_t bit = row % line_rows / kLineLanes * layout_.bits;
      first_ = panels.data + row / line_rows * kLineBytes + row % kLineLanes / 4 * 16 +
               bit / 8 * 4 + row % 4;
      first_bit_ = static_cast<int>(bit % 8);
      stride_ = layout_.column_bytes();
    } else if (layout_.is_by_row()) {
      first_ = panels.data + row * layout_.row_bytes();
      stride_ = layout_.block_bytes() / kPanelRows;
      word_stride_ = 1;
    } else {
      first_ = panels.data + layout_.lead_bytes() + row / kPanelRows * layout_.panel_bytes() +
               row % kPanelRows * 4;
      stride_ = layout_.block_bytes();
    }
  }

  void store(const Block& block, const uint8_t* from) const {
    BlockCodes codes = {};
    std::copy_n(from, block.count, codes.begin());
    if (layout_.order == Order::kTwoOfFour) return store_pairs(block, codes);
    if (layout_.levels == Levels::kTrellis)
      return store_trellis_words(codes, layout_.bits, words(block));
    if (!layout_.is_by_column())
      return store_streams(codes, size_ / 4, layout_.bits, words(block), word_stride_);
    for (int64_t i = 0; i < block.count; ++i) cell(block, i) |= codes[i] << first_bit_;
  }

  BlockCodes load(const Block& block) const {
    if (layout_.order == Order::kTwoOfFour) return load_pairs(block);
    if (layout_.levels == Levels::kTrellis) return load_trellis_words(layout_.bits, words(block));
    if (!layout_.is_by_column())
      return load_streams(size_ / 4, layout_.bits, words(block), word_stride_);
    BlockCodes codes = {};
    for (int64_t i = 0; i < block.count; ++i)
      codes[i] = (cell(block, i) >> first_bit_) & ((1U << layout_.bits) - 1);
    return codes;
  }

  /// The block's center, zero point or offset.
  float shift(const Block& block) const {
    if (!layout_.has_shifts()) return static_cast<float>(layout_.center);
    return load_group(layout_, shifts_, scale_index(block));
  }

  int64_t scale_index(const Block& block) const {
    return scale_index_ + block.group * layout_.scale_stride();
  }

 private:
  static constexpr int kRuns = kLongBlock / 4;
  static constexpr int slot(int run, int which) { return run / 4 * 8 + which * 4 + run % 4; }

  uint32_t* words(const Block& block) const {
    return reinterpret_cast<uint32_t*>(first_ + block.index * stride_);
  }
  uint32_t* places_of(const Block& block) const {
    return words(block) + layout_.bits / 2 * kPanelRows;
  }
  uint8_t& cell(const Block& block, int64_t column) const {
    return *reinterpret_cast<uint8_t*>(first_ + (block.index * size_ + column) * stride_);
  }

  void store_pairs(const Block& block, BlockCodes codes) const {
    const auto zero = static_cast<uint8_t>(shift(block));
    std::fill(codes.begin() + block.count, codes.end(), zero);
    BlockCodes kept = {};
    BlockCodes places = {};
    for (int run = 0; run < kRuns; ++run) {
      unsigned used = 0;
      for (int place = 0; place < 4; ++place)
        used |= (codes[4 * run + place] != zero ? 1U : 0U) << place;
      used = two_places(used);
      for (int which = 0; which < 2; ++which, used &= used - 1) {
        places[slot(run, which)] = std::countr_zero(used);
        kept[slot(run, which)] = codes[4 * run + std::countr_zero(used)];
      }
    }
    store_streams(kept, 4, layout_.bits, words(block));
    store_streams(places, 4, 2, places_of(block));
  }

  BlockCodes load_pairs(const Block& block) const {
    const BlockCodes kept = load_streams(4, layout_.bits, words(block));
    const BlockCodes places = load_streams(4, 2, places_of(block));
    BlockCodes codes = {};
    codes.fill(static_cast<uint8_t>(shift(block)));
    for (int run = 0; run < kRuns; ++run) {
      for (int which = 0; which < 2; ++which)
        codes[4 * run + places[slot(run, which)]] = kept[slot(run, which)];
    }
    return codes;
  }

  const PanelLayout& layout_;
  const std::byte* shifts_;
  int64_t scale_index_;
  int size_;
  std::byte* first_ = nullptr;
  int first_bit_ = 0;
  int64_t word_stride_ = kPanelRows;
  int64_t stride_ = 0;  ///< From column to column, or from block to block.
};

void dequantize_trellis_row(const Panels& panels, int64_t row, float* values) {
  const PanelLayout& layout = panels.layout;
  const auto above = [&](int lag) {
    return row % kTrellisRows < lag ? std::nullopt : std::optional(RowCodes(panels, row - lag));
  };
  const RowCodes own(panels, row);
  const std::optional<RowCodes> previous = above(1);
  const std::optional<RowCodes> earlier = above(trellis_lag(layout.bits));
  const std::byte* const scales = panels.scales();
  for_each_block(layout, [&](const Block& block) {
    const float scale = load_group(layout, scales, own.scale_index(block));
    const BlockCodes codes = own.load(block);
    const BlockCodes previous_codes = previous ? previous->load(block) : BlockCodes();
    const BlockCodes earlier_codes = earlier ? earlier->load(block) : BlockCodes();
    for (int64_t i = 0; i < block.count; ++i) {
      const int level = layout.trellis.level(codes[i] ^ earlier_codes[i], previous_codes[i]);
      values[block.column + i] = scale * static_cast<float>(level);
    }
  });
}

}  // namespace

void pack_mask(const Panels& panels, int64_t row, const uint8_t* kept) {
  for_each_mask(panels, row, [&](int64_t column, uint32_t& mask) {
    mask |= uint32_t{kept[column]} << (row % kPanelRows);
  });
}

void unpack_mask(const Panels& panels, int64_t row, uint8_t* kept) {
  for_each_mask(panels, row, [&](int64_t column, uint32_t mask) {
    kept[column] = (mask >> (row % kPanelRows)) & 1U;
  });
}

void build_index(const Panels& panels) {
  int64_t cells = 0;
  for (int64_t panel = 0; panel < panels.layout.panels(); ++panel) {
    panels.index()[panel] = cells;
    for (const uint32_t mask : std::span(panels.masks(panel), panels.layout.columns)) {
      cells += std::popcount(mask);
    }
  }
}

void pack_row(const Panels& panels, int64_t row, const void* cells) {
  const auto* const from = static_cast<const uint8_t*>(cells);
  if (panels.layout.has_codes()) {
    const RowCodes codes(panels, row);
    for_each_block(panels.layout,
                   [&](const Block& block) { codes.store(block, from + block.column); });
    return;
  }
  if (panels.layout.order == Order::kTwoOfFour) choose_float_places(panels, row, from);
  const int64_t size = panels.layout.float_bytes();
  for_each_float(panels, row, [&](int64_t column, std::byte* cell) {
    copy_float(cell, from + column * size, size);
  });
}

void unpack_row(const Panels& panels, int64_t row, void* cells) {
  auto* const to = static_cast<uint8_t*>(cells);
  if (panels.layout.has_codes()) {
    const RowCodes codes(panels, row);
    for_each_block(panels.layout, [&](const Block& block) {
      std::copy_n(codes.load(block).begin(), block.count, to + block.column);
    });
    return;
  }
  const int64_t size = panels.layout.float_bytes();
  std::memset(cells, 0, panels.layout.columns * size);
  for_each_float(panels, row, [&](int64_t column, const std::byte* cell) {
    copy_float(to + column * size, cell, size);
  });
}

void pack_groups(const PanelLayout& layout, int64_t row, const float* values, std::byte* array) {
  int64_t index = layout.scale_index(row);
  for (const float value : std::span(values, layout.groups())) {
    if (layout.float32_scales) {
      reinterpret_cast<float*>(array)[index] = value;
    } else {
      reinterpret_cast<hwy::float16_t*>(array)[index] = hwy::F16FromF32(value);
    }
    index += layout.scale_stride();
  }
}

void unpack_groups(const PanelLayout& layout, int64_t row, const std::byte* array, float* values) {
  int64_t index = layout.scale_index(row);
  for (float& value : std::span(values, layout.groups())) {
    value = load_group(layout, array, index);
    index += layout.scale_stride();
  }
}

void dequantize_row(const Panels& panels, int64_t row, float* values) {
  const PanelLayout& layout = panels.layout;
  if (!layout.has_codes()) {
    std::fill_n(values, layout.columns, 0.0F);
    for_each_float(panels, row, [&](int64_t column, const std::byte* cell) {
      values[column] = load_float(layout.cell, cell);
    });
    return;
  }
  if (layout.levels == Levels::kTrellis) return dequantize_trellis_row(panels, row, values);
  const RowCodes stored(panels, row);
  const std::byte* const scales = panels.scales();
  for_each_block(layout, [&](const Block& block) {
    const float scale = load_group(layout, scales, stored.scale_index(block));
    const float shift = stored.shift(block);
    const BlockCodes codes = stored.load(block);
    const auto decode = [&](const auto& value_of) {
      std::transform(codes.begin(), codes.begin() + block.count, values + block.column, value_of);
    };
    if (layout.levels == Levels::kTable)
      return decode([&](uint8_t code) { return scale * layout.table[code]; });
    if (layout.levels == Levels::kOffset)
      return decode([=](float code) { return scale * code + shift; });
    decode([=](float code) { return scale * (code - shift); });
  });
  if (!layout.is_masked()) return;
  for_each_mask(panels, row, [&](int64_t column, uint32_t mask) {
    if (((mask >> (row % kPanelRows)) & 1U) == 0) values[column] = 0;
  });
}

}  // namespace torchsmash::kernels
