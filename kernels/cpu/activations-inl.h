// Turns float activations into `RoundedBlock`s.
#if defined(TORCHSMASH_ACTIVATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_ACTIVATIONS_INL_H
#undef TORCHSMASH_ACTIVATIONS_INL_H
#else
#define TORCHSMASH_ACTIVATIONS_INL_H
#endif

#include <cmath>

#include "kernels/cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

template <int Block>
HWY_INLINE void finish_block(float scale, int32_t sum, int center, RoundedBlock<Block>& out) {
  // Unsigned, as the sum of a block with a NaN is arbitrary and may overflow.
  out.start =
      static_cast<int32_t>(kStartBits - static_cast<uint32_t>(center) * static_cast<uint32_t>(sum));
  out.scale = hwy::BitCastScalar<float>(hwy::BitCastScalar<uint32_t>(scale) & ~3U);
  out.undo = -hwy::BitCastScalar<float>(kStartBits) * out.scale;
  out.sum = out.scale * static_cast<float>(sum);
}

/// Stores `code_of(values)` for each vector of a block, and returns the sum of the codes.
template <int Block, typename CodeOf>
HWY_INLINE int32_t store_codes(const float* x, RoundedBlock<Block>& out, const CodeOf& code_of) {
  const hn::CappedTag<float, HWY_MIN(Block, kLanes)> f32;
  const hn::RebindToSigned<decltype(f32)> i32;
  const hn::Rebind<int8_t, decltype(f32)> i8;
  auto sums = hn::Zero(i32);
  HWY_UNROLL(8) for (size_t i = 0; i < Block; i += hn::MaxLanes(f32)) {
    const auto codes = code_of(hn::LoadU(f32, x + i));
    hn::StoreU(hn::DemoteTo(i8, codes), i8, out.codes.data() + i);
    sums = hn::Add(sums, codes);
  }
  return hn::ReduceSum(i32, sums);
}

/// Magnitudes are compared as integers, among which NaN is the largest and cannot get lost.
template <int Block>
HWY_INLINE float peak_of(const float* x) {
  const hn::CappedTag<float, HWY_MIN(Block, kLanes)> f32;
  const hn::RebindToSigned<decltype(f32)> i32;
  auto largest = hn::BitCast(i32, hn::Abs(hn::LoadU(f32, x)));
  HWY_UNROLL(8) for (size_t i = hn::MaxLanes(f32); i < Block; i += hn::MaxLanes(f32)) {
    largest = hn::Max(largest, hn::BitCast(i32, hn::Abs(hn::LoadU(f32, x + i))));
  }
  return hwy::BitCastScalar<float>(hn::ReduceMax(i32, largest));
}

/// The nearest integers. Those of values that are out of range or NaN are arbitrary.
template <typename Vector>
HWY_INLINE auto nearest(Vector values) {
  const hn::DFromV<Vector> f32;
  const hn::RebindToSigned<decltype(f32)> i32;
  const auto start = hn::Set(i32, kStartBits);
  return hn::Sub(hn::BitCast(i32, hn::Add(values, hn::BitCast(f32, start))), start);
}

/// Each step of a block waits for the one before, so all blocks take a step before the next.
template <int Block>
HWY_INLINE void round_blocks(const float* x, int64_t count, int center, RoundedBlock<Block>* out) {
  constexpr int64_t kBatch = 16;
  constexpr float kSmallestPeak = 1e-36F;  // Below it 127 / peak overflows.
  for (; count > 0; count -= kBatch) {
    const int64_t batch = std::min(count, kBatch);
    float inverses[kBatch];
    float scales[kBatch];
    for (int64_t i = 0; i < batch; ++i) {
      const float peak = peak_of<Block>(x + i * Block);
      inverses[i] = 127 / std::max(peak, kSmallestPeak);
      scales[i] = peak / 127;
    }
    for (int64_t i = 0; i < batch; ++i, x += Block, ++out) {
      const int32_t sum = store_codes(x, *out, [&](auto values) HWY_ATTR {
        return nearest(hn::Mul(values, hn::Set(hn::DFromV<decltype(values)>(), inverses[i])));
      });
      finish_block(scales[i], sum, center, *out);
    }
  }
}

template <int Block>
HWY_INLINE void encode_block(const float* x, float step, int shift, int center,
                             RoundedBlock<Block>& out) {
  const int32_t sum = store_codes(x, out, [&](auto values) HWY_ATTR {
    const auto levels = nearest(hn::Mul(values, hn::Set(hn::DFromV<decltype(values)>(), 1 / step)));
    return hn::Sub(levels, hn::Set(hn::DFromV<decltype(levels)>(), shift));
  });
  const float peak = peak_of<Block>(x);
  finish_block(std::isnan(peak) ? peak : step, sum, center, out);
}

/// Calls `convert(values, count, blocks)` for the blocks of a row. `padding` must get the code 0.
template <int Block, typename Convert>
void convert_row(const PanelLayout& layout, const float* x, float padding, std::byte* rounded,
                 const Convert& convert) {
  static_assert(sizeof(RoundedBlock<Block>) == Block + 16);
  auto* out = reinterpret_cast<RoundedBlock<Block>*>(rounded);
  const int64_t piece = layout.group_size % Block == 0 ? layout.columns : layout.group_size;
  for (int64_t first = 0; first < layout.columns; first += piece) {
    const int64_t length = std::min(piece, layout.columns - first);
    convert(x + first, length / Block, out);
    out += length / Block;
    if (const int64_t left = length % Block; left > 0) {
      float padded[Block];
      std::fill_n(padded, Block, padding);
      std::copy_n(x + first + length - left, left, padded);
      convert(padded, 1, out++);
    }
  }
}

inline void round_activations(const PanelLayout& layout, const float* x, std::byte* rounded) {
  const auto convert =
      [center = center_for_dot(layout)](const float* values, int64_t count, auto* blocks)
          HWY_ATTR { round_blocks(values, count, center, blocks); };
  if (layout.block() == kLongBlock) return convert_row<kLongBlock>(layout, x, 0, rounded, convert);
  convert_row<kShortBlock>(layout, x, 0, rounded, convert);
}

inline void encode_activations(const PanelLayout& layout, const float* x, float step, int shift,
                               std::byte* rounded) {
  const auto convert = [=, center = center_for_dot(layout)](const float* values, int64_t count,
                                                            auto* blocks) HWY_ATTR {
    for (int64_t i = 0; i < count; ++i)
      encode_block(values + i * std::ssize(blocks->codes), step, shift, center, blocks[i]);
  };
  const float padding = step * static_cast<float>(shift);
  if (layout.block() == kLongBlock)
    return convert_row<kLongBlock>(layout, x, padding, rounded, convert);
  convert_row<kShortBlock>(layout, x, padding, rounded, convert);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
