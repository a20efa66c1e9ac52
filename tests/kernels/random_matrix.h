#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "kernels/cpu/kernel_set.h"

namespace torchsmash::kernels {

inline constexpr float kPoison = -12345;

struct alignas(64) Line {
  std::array<std::byte, 64> bytes = {};
};

inline std::vector<float> normal(int64_t count, std::mt19937& random) {
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

/// Its tables reach both ends of the levels' range. A column of the highest code gives the top.
constexpr PanelLayout trellis_layout(int bits) {
  PanelLayout layout = {.bits = bits, .levels = Levels::kTrellis, .center = trellis_center(bits)};
  const int last = trellis_entries(bits) - 1;
  for (int i = 0; i <= last; ++i) {
    layout.trellis.mixed[i] = static_cast<int8_t>(i == 0 ? layout.center - 21 : i * 7 % 11);
    layout.trellis.previous[i] = static_cast<int8_t>(i == last ? 20 : i * 5 % 13);
  }
  if (bits < 5) layout.trellis.mixed[1] = static_cast<int8_t>(-layout.center);
  return layout;
}

/// The level of `row` in a column of codes, by the definition in docs/file-format.md.
template <typename CodeOf>
int trellis_level(const PanelLayout& layout, int64_t row, const CodeOf& code_of) {
  constexpr std::array kLags = {4, 3, 2, 2};
  const auto above = [&](int lag) -> unsigned { return row % 256 < lag ? 0 : code_of(row - lag); };
  const unsigned mixed = above(0) ^ above(kLags.at(layout.bits - 2));
  const int sum = layout.trellis.mixed.at(mixed & 15U) + layout.trellis.previous.at(above(1) & 15U);
  return (mixed & 16U) == 0 ? sum : -1 - sum;
}

/// A random matrix, packed, with its values worked out here in double precision.
class Matrix {
 public:
  Matrix(const PanelLayout& layout, std::mt19937& random, bool extreme = false)
      : memory_(divide_up(layout.total_bytes(), 64)),
        panels{layout, reinterpret_cast<std::byte*>(memory_.data())},
        values(layout.rows * layout.columns),
        sizes(values.size()) {
    std::vector<uint8_t> kept(values.size(), 1);
    if (layout.is_masked()) fill_masks(kept, random);
    for (int64_t row = 0; row < layout.rows; ++row) {
      if (layout.has_codes()) {
        fill_codes(row, random, extreme);
      } else if (layout.cell == Cell::kFloat32) {
        fill_floats<uint32_t>(row, random);
      } else {
        fill_floats<uint16_t>(row, random);
      }
    }
    for (size_t i = 0; i < kept.size(); ++i) values[i] *= kept[i];
  }

 private:
  /// Draws two to four places to prune at the start of each run of four.
  static bool is_pruned(int64_t place, unsigned& pruned, std::mt19937& random) {
    if (place == 0) pruned = 0;
    while (std::popcount(pruned) < 2) pruned = random() % 16;
    return (pruned >> place & 1U) != 0;
  }

  void fill_masks(std::vector<uint8_t>& kept, std::mt19937& random) const {
    const unsigned tenths = random() % 11;
    for (uint8_t& flag : kept) flag = random() % 10 < tenths;
    std::vector<uint8_t> again(kept.size());
    for (int64_t row = 0; row < panels.layout.rows; ++row) {
      pack_mask(panels, row, &kept[row * panels.layout.columns]);
      unpack_mask(panels, row, &again[row * panels.layout.columns]);
    }
    EXPECT_EQ(again, kept);
    if (panels.layout.is_squeezed()) build_index(panels);
  }

  void fill_codes(int64_t row, std::mt19937& random, bool extreme) {
    const PanelLayout& layout = panels.layout;
    const unsigned count = 1U << layout.bits;
    // Multiples of 1/1024 below 1 are exact in f16.
    const auto fraction = [&] {
      return static_cast<float>(random() % 2047) / 1024 - 1023.0F / 1024;
    };
    std::vector<float> scales(layout.groups());
    std::vector<float> shifts(layout.groups());
    for (float& scale : scales) scale = fraction() * (layout.float32_scales ? 1e6F : 1);
    for (float& shift : shifts) {
      shift = layout.levels == Levels::kOffset ? fraction() : static_cast<float>(random() % count);
    }
    std::vector<uint8_t> codes(layout.columns);
    unsigned pruned = 0;
    for (int64_t c = 0; c < layout.columns; ++c) {
      codes[c] = extreme ? count - 1 : random() % count;
      if (layout.order == Order::kTwoOfFour &&
          is_pruned(c % layout.group_size % 4, pruned, random)) {
        codes[c] =
            layout.has_shifts() ? static_cast<int>(shifts[c / layout.group_size]) : layout.center;
      }
      const uint8_t code = codes[c];
      const double scale = scales[c / layout.group_size];
      const double shift = shifts[c / layout.group_size];
      const bool is_table = layout.levels == Levels::kTable;
      double level = is_table ? double{layout.table.at(code)} : code;
      codes_.push_back(code);
      if (layout.levels == Levels::kTrellis) {
        const auto code_of = [&](int64_t r) { return codes_[r * layout.columns + c]; };
        level = layout.center + trellis_level(layout, row, code_of);
      }
      const double offset = layout.levels == Levels::kOffset      ? shift
                            : layout.levels == Levels::kZeroPoint ? -scale * shift
                                                                  : -scale * layout.center;
      values[row * layout.columns + c] = scale * level + offset;
      // The int8 kernels shift a table's levels by 128 to make them unsigned.
      const double largest = is_table && supports_int8(layout) ? level + 256 : std::abs(level);
      sizes[row * layout.columns + c] = std::abs(scale) * largest + std::abs(offset);
    }
    pack_groups(layout, row, scales.data(), panels.scales());
    if (layout.has_shifts()) pack_groups(layout, row, shifts.data(), panels.shifts());
    pack_row(panels, row, codes.data());
    std::vector<uint8_t> again(layout.columns);
    unpack_row(panels, row, again.data());
    EXPECT_EQ(again, codes);
  }

  template <typename Bits>
  void fill_floats(int64_t row, std::mt19937& random) {
    const PanelLayout& layout = panels.layout;
    const int fraction_bits = layout.cell == Cell::kFloat16 ? 10 : sizeof(Bits) == 4 ? 23 : 7;
    const int bias = layout.cell == Cell::kFloat16 ? 15 : 127;
    std::vector<Bits> cells(layout.columns);
    unsigned pruned = 0;
    for (int64_t c = 0; c < layout.columns; ++c) {
      if (layout.order == Order::kTwoOfFour && is_pruned(c % 4, pruned, random)) continue;
      const unsigned sign = random() % 2;
      const int exponent = static_cast<int>(random() % 8) - 6;
      const unsigned fraction = random() % (1U << fraction_bits);
      cells[c] = sign << (8 * sizeof(Bits) - 1) |
                 static_cast<unsigned>(exponent + bias) << fraction_bits | fraction;
      const double size = std::ldexp(1 + std::ldexp(fraction, -fraction_bits), exponent);
      sizes[row * layout.columns + c] = size;
      values[row * layout.columns + c] = sign == 0 ? size : -size;
    }
    pack_row(panels, row, cells.data());
  }

  std::vector<Line> memory_;
  std::vector<uint8_t> codes_;

 public:
  Panels panels;
  std::vector<double> values;
  std::vector<double>
      sizes;  ///< Of the terms that make up each value, which set the rounding error.
};

}  // namespace torchsmash::kernels
