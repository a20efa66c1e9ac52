// f16 and bf16, from their definitions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/cuda/tile_layout.h"

namespace torchsmash::kernels::cuda::emulator {

/// Of the low half.
inline float from_half(uint32_t bits, Type type) {
  if (type == Type::kBf16) return std::bit_cast<float>(bits << 16U);
  const uint32_t sign = (bits & 0x8000U) << 16U;
  const uint32_t rest = (bits & 0x7FFFU) << 13U;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | rest);
  return static_cast<float>(std::bit_cast<float>(sign | rest) * 0x1p112);
}

/// To the nearest, and at a tie to the even one.
inline uint16_t to_half(double value, Type type) {
  if (std::isnan(value)) return 0x7FFF;
  const int fraction_bits = type == Type::kF16 ? 10 : 7;
  const int least_exponent = type == Type::kF16 ? -14 : -126;
  const double size = std::min(std::abs(value), 0x1p200);
  const int exponent = size == 0 ? least_exponent : std::max(std::ilogb(size), least_exponent);
  // The leading one, or a carry out of the fraction, adds to the exponent's field.
  const int bits = ((exponent - least_exponent) << fraction_bits) +
                   static_cast<int>(std::nearbyint(std::ldexp(size, fraction_bits - exponent)));
  return std::min(bits, type == Type::kF16 ? 0x7C00 : 0x7F80) | (std::signbit(value) ? 0x8000 : 0);
}

}  // namespace torchsmash::kernels::cuda::emulator
