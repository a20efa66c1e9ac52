// One head's key or value of one token, in a quantized KV cache.
//
// A row is a float32 scale, followed by unsigned codes that stand for `scale * (code - center)`.
// With 4 bits, byte i holds the code i in its low half, and the code i + size / 2 in its high half.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace torchsmash::kernels {

struct CacheRow {
  static constexpr int64_t kScaleBytes = sizeof(float);

  int64_t size = 0;  ///< It is even.
  int bits = 8;      ///< 4 or 8.

  constexpr int64_t code_bytes() const { return size * bits / 8; }
  constexpr int64_t bytes() const { return kScaleBytes + code_bytes(); }
  constexpr float center() const { return static_cast<float>((1 << bits) - 1) / 2; }

  static const uint8_t* codes_of(const uint8_t* row) { return row + kScaleBytes; }
  static float scale_of(const uint8_t* row) {
    float scale = 0;
    std::memcpy(&scale, row, kScaleBytes);
    return scale;
  }

  /// A value that is not finite makes the whole row NaN.
  void encode(const float* x, uint8_t* row) const {
    // Magnitudes have the order of their bits, in which NaN is the largest.
    uint32_t peak = 0;
    for (int64_t i = 0; i < size; ++i)
      peak = std::max(peak, std::bit_cast<uint32_t>(std::abs(x[i])));
    const float scale = std::bit_cast<float>(peak) / center();
    const float stored = std::isfinite(scale) ? scale : NAN;
    std::memcpy(row, &stored, kScaleBytes);
    uint8_t* const codes = row + kScaleBytes;
    if (!std::isnormal(scale)) return static_cast<void>(std::fill_n(codes, code_bytes(), 0));
    const auto code = [inverse = 1 / scale, shift = center() + 0.5F](float value) {
      return static_cast<uint8_t>(value * inverse + shift);
    };
    const int64_t count = code_bytes();
    for (int64_t i = 0; bits == 8 && i < count; ++i) codes[i] = code(x[i]);
    for (int64_t i = 0; bits == 4 && i < count; ++i)
      codes[i] = code(x[i]) | code(x[count + i]) << 4;
  }
};

/// The keys and values that one head attends to, each as `length` consecutive rows.
struct QuantizedMemory {
  const uint8_t* keys = nullptr;
  const uint8_t* values = nullptr;
  int64_t length = 0;
  CacheRow row;

  /// The floats of scratch that attention takes for `count` queries.
  constexpr int64_t scratch_floats(int64_t count) const { return count * length + 16 * row.size; }
};

}  // namespace torchsmash::kernels
