// Random weights in their stored form, with the values that they stand for in double precision.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/cuda/emulator/halves.h"
#include "tests/cuda/device.h"

namespace torchsmash::kernels::cuda::testing {

using Values = std::vector<double>;

inline double rounded(double value, Type type) {
  return type == Type::kF32 ? static_cast<float>(value)
                            : emulator::from_half(emulator::to_half(value, type), type);
}

inline uint32_t bits_of(double value, Type type) {
  return type == Type::kF32 ? std::bit_cast<uint32_t>(static_cast<float>(value))
                            : emulator::to_half(value, type);
}

/// Fields from the lowest bit on.
struct BitString {
  void add(uint32_t field, int bits) {
    for (int i = 0; i < bits; ++i, ++length) {
      if (length % 8 == 0) bytes.push_back(0);
      bytes.back() |= (field >> i & 1U) << (length % 8);
    }
  }
  void end_row() { length = 0; }

  std::vector<uint8_t> bytes;
  int64_t length = 0;
};

inline Floats upload_floats(Arena& arena, const Values& values, Type type) {
  BitString string;
  for (const double value : values) string.add(bits_of(value, type), 8 * size_of(type));
  return {arena.upload(string.bytes), type};
}

inline Values download_floats(const Arena& arena, Floats floats, size_t count) {
  if (floats.type == Type::kF32) {
    const auto wide = arena.download<float>(floats.data, count);
    return {wide.begin(), wide.end()};
  }
  Values values(count);
  std::ranges::transform(arena.download<uint16_t>(floats.data, count), values.begin(),
                         [&](uint16_t bits) { return emulator::from_half(bits, floats.type); });
  return values;
}

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  int below(int end) { return static_cast<int>(engine_() % end); }

  /// From -4 to 4: whole, or any that the type holds.
  double number(bool is_whole, Type type) {
    return is_whole ? below(9) - 4 : rounded((below(1 << 23) - (1 << 22)) * 0x1p-20, type);
  }

 private:
  std::mt19937 engine_;
};

enum class Levels { kSymmetric, kZeroPoints, kOffsets, kCodebook };

struct Recipe {
  int bits = 4;
  int group_size = 32;  ///< Larger than a row for the whole row.
  Levels levels = Levels::kSymmetric;
  int kept = 0;  ///< Of each run; with no run, the percentage that a bitmask keeps.
  int run = 0;
  Type type = Type::kF16;  ///< Of the scales, or of float values.
};

/// With `is_exact`, every weight has at most 8 significant bits, so that no kernel rounds it.
class TestWeight {
 public:
  TestWeight(Arena& arena, Random& random, const Recipe& recipe, int rows, int columns,
             bool is_exact)
      : random_(random), recipe_(recipe), is_exact_(is_exact) {
    stored = {.rows = rows,
              .columns = columns,
              .bits = recipe.bits,
              .kept = recipe.run == 0 ? 0 : recipe.kept,
              .run = recipe.run};
    if (recipe.bits <= 8) stored.group_size = std::min(recipe.group_size, columns);
    for (int i = 0; recipe.levels == Levels::kCodebook && i < 16; ++i)
      codebook_.push_back(static_cast<float>(random.number(false, Type::kF32)));
    for (int row = 0; row < rows; ++row) add_row();
    stored.values = {arena.upload(cells_.bytes), recipe.type};
    stored.scales = upload_floats(arena, scales_, recipe.type);
    stored.offsets = upload_floats(arena, offsets_, recipe.type);
    stored.zero_points = arena.upload(zero_points_.bytes);
    stored.codebook = arena.upload(codebook_);
    stored.bitmask = arena.upload(bitmask_.bytes);
    stored.row_starts = stored.bitmask == nullptr ? nullptr : arena.upload(row_starts_);
    stored.positions = arena.upload(positions_.bytes);
  }

  StoredWeight stored;
  Values values;
  Values sizes;  ///< Of each value's terms, to which its rounding error is relative.

 private:
  /// Also past the row's end, in a last run that is short.
  std::vector<bool> choose_kept() {
    std::vector<bool> kept;
    while (std::ssize(kept) < stored.columns) {
      if (recipe_.run == 0) {
        kept.push_back(recipe_.kept == 0 || random_.below(100) < recipe_.kept);
        if (recipe_.kept != 0) bitmask_.add(kept.back() ? 1 : 0, 1);
        continue;
      }
      for (int place = 0, missing = recipe_.kept; place < recipe_.run; ++place) {
        kept.push_back(random_.below(recipe_.run - place) < missing);
        if (!kept.back()) continue;
        --missing;
        positions_.add(place, std::countr_zero(static_cast<unsigned>(recipe_.run)));
      }
    }
    return kept;
  }

  void start_group() {
    scales_.push_back(is_exact_ ? std::ldexp(1, -random_.below(3))
                                : rounded(random_.number(false, Type::kF32) / 16, recipe_.type));
    const int point = random_.below(1 << recipe_.bits);
    zero_ = recipe_.levels == Levels::kSymmetric    ? 1 << (recipe_.bits - 1)
            : recipe_.levels == Levels::kZeroPoints ? point
                                                    : 0;
    if (recipe_.levels == Levels::kZeroPoints) zero_points_.add(point, recipe_.bits);
    if (recipe_.levels == Levels::kOffsets)
      offsets_.push_back(rounded(-point * scales_.back(), recipe_.type));
  }

  /// The two terms of its value.
  std::pair<double, double> add_cell() {
    if (recipe_.bits > 8) {
      const double value = random_.number(is_exact_, recipe_.type);
      cells_.add(bits_of(value, recipe_.type), recipe_.bits);
      return {value, 0};
    }
    const int code = random_.below(1 << recipe_.bits);
    cells_.add(code, recipe_.bits);
    return {scales_.back() * (codebook_.empty() ? double(code - zero_) : codebook_[code]),
            offsets_.empty() ? 0 : offsets_.back()};
  }

  void add_row() {
    row_starts_.push_back(std::ssize(cells_.bytes));
    const std::vector<bool> kept = choose_kept();
    for (int column = 0; column < std::ssize(kept); ++column) {
      if (recipe_.bits <= 8 && column < stored.columns && column % stored.group_size == 0)
        start_group();
      const auto [first, second] = kept[column] ? add_cell() : std::pair(0.0, 0.0);
      if (column >= stored.columns) continue;
      values.push_back(first + second);
      sizes.push_back(std::abs(first) + std::abs(second));
    }
    for (BitString* string : {&cells_, &zero_points_, &bitmask_, &positions_}) string->end_row();
  }

  Random& random_;
  Recipe recipe_;
  bool is_exact_;
  int zero_ = 0;
  BitString cells_, zero_points_, bitmask_, positions_;
  Values scales_, offsets_;
  std::vector<float> codebook_;
  std::vector<int64_t> row_starts_;
};

}  // namespace torchsmash::kernels::cuda::testing
