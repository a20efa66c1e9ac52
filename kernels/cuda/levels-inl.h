// Turns codes into pairs of half floats, in registers.
//
// A code that is put into the low bits of 1024 in f16, or of 128 in bf16, adds to that number
// exactly. The zero is taken off before the scale is applied, which loses nothing. For bf16, the
// f16 scale and offset are rounded too.
#pragma once

#include "kernels/cuda/floats-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

template <Type kType>
TORCHSMASH_DEVICE uint32_t twice(float value) {
  return ptx::make_pair<kType>(value, value);
}

/// One group of the four rows of a band that a lane works on.
template <Type kType, int kBits>
class Levels {
 public:
  /// `block` is the group's place in shared memory.
  TORCHSMASH_DEVICE void load(const TileLayout& layout, int block, int lane) {
    const auto scales = ptx::load_shared<Words<2>>(block + scale_at(lane / 4));
    Words<2> zeros = {};
    if (layout.zero != Zero::kFixed)
      zeros = ptx::load_shared<Words<2>>(block + kScaleBytes + scale_at(lane / 4));
    TORCHSMASH_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float zero = ptx::widen<Type::kF16>(zeros[i / 2] >> (16 * (i % 2)));
      const float point =
          layout.zero == Zero::kPoints ? zero : static_cast<float>(layout.fixed_zero);
      scale_[i] = twice<kType>(ptx::widen<Type::kF16>(scales[i / 2] >> (16 * (i % 2))));
      shift_[i] = twice<kType>(kIsInTwoParts ? -point : -kBase - point);
      offset_[i] = layout.zero == Zero::kOffsets ? twice<kType>(zero) : 0;
    }
  }

  /// The weights of the codes in the low bits of each half of `codes`.
  TORCHSMASH_DEVICE uint32_t decode(uint32_t codes, int row) const {
    constexpr uint32_t kBoth = 0x10001;
    constexpr uint32_t kBaseBits = kBoth * (kType == Type::kF16 ? 0x6400 : 0x4300);
    constexpr uint32_t kOne = kBoth * (kType == Type::kF16 ? 0x3C00 : 0x3F80);
    constexpr uint32_t kMask = kBoth * (kBits == 4 || kIsInTwoParts ? 0xF : 0xFF);
    uint32_t level = ptx::and_or(codes, kMask, kBaseBits);
    if constexpr (kIsInTwoParts) {  // 16 (128 + high) - 2176 + (128 + low)
      const uint32_t high = ptx::and_or(codes >> 4U, kMask, kBaseBits);
      level = ptx::fma_pair<kType>(ptx::fma_pair<kType>(high, kBoth * 0x4180, kBoth * 0xC508), kOne,
                                   level);
    }
    return ptx::fma_pair<kType>(ptx::fma_pair<kType>(level, kOne, shift_[row]), scale_[row],
                                offset_[row]);
  }

 private:
  static constexpr float kBase = kType == Type::kF16 ? 1024 : 128;
  static constexpr bool kIsInTwoParts = kType == Type::kBf16 && kBits == 8;  // It has room for 7.

  std::array<uint32_t, 4> scale_ = {};
  std::array<uint32_t, 4> shift_ = {};
  std::array<uint32_t, 4> offset_ = {};
};

}  // namespace
}  // namespace torchsmash::kernels::cuda
