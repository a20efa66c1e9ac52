// Turns float activations into `RoundedBlock`s, or into per-token codes.
#if defined(TORCHSMASH_ACTIVATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_ACTIVATIONS_INL_H
#undef TORCHSMASH_ACTIVATIONS_INL_H
#else
#define TORCHSMASH_ACTIVATIONS_INL_H
#endif

#include <bit>

#include "kernels/cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

constexpr float kSmallestPeak = 1e-36F;  ///< Below it 127 / peak overflows.

/// Converts as many blocks at once as a vector has lanes. Each lane then stands for a block, which
/// saves most of the work across lanes.
template <int Block>
class BlockBatch {
 public:
  static constexpr hn::CappedTag<float, HWY_MIN(Block, kLanes)> kFloat{};
  static constexpr hn::RebindToSigned<decltype(kFloat)> kInt{};
  static constexpr int kSize = hn::MaxLanes(kFloat);
  using Values = hn::Vec<decltype(kFloat)>;
  using Codes = hn::Vec<decltype(kInt)>;

  BlockBatch(const float* x, int64_t count, RoundedBlock<Block>* out)
      : x_(x), count_(std::min<int64_t>(count, kSize)), out_(out) {}

  /// Returns each block's `peak`, with the headroom for levels of `Bits`. Magnitudes are compared
  /// as integers, among which NaN is the largest and cannot get lost.
  template <int Bits>
  HWY_INLINE Values peaks() const {
    const auto larger = [](Codes a, Codes b) HWY_ATTR { return hn::Max(a, b); };
    const auto size = [](Values x) HWY_ATTR { return hn::BitCast(kInt, hn::Abs(x)); };
    return hn::BitCast(
        kFloat, reduce<kSize>(0, larger, [&](int block) HWY_ATTR {
          Values x[kVectors];
          load(block, x);
          const auto largest = [&](const auto& of) HWY_ATTR {
            Codes best = size(of(x[0]));
            HWY_UNROLL(8) for (int i = 1; i < kVectors; ++i) best = hn::Max(best, size(of(x[i])));
            return best;
          };
          const Codes peak = largest([](Values one) HWY_ATTR { return one; });
          if constexpr (Bits == 8) {
            const Values pairs = hn::BitCast(kFloat, largest(pair_sums));
            return hn::Max(peak, size(hn::Mul(pairs, hn::Set(kFloat, 127.0F / 126))));
          } else if constexpr (Bits == 7) {
            const auto half = [&](int first) HWY_ATTR {
              return size(hn::Mul(twice_larger_side<kVectors / 2>(x + first),
                                  hn::Set(kFloat, 127.0F / (2 * 254))));
            };
            return hn::Max(peak, hn::Max(half(0), half(kVectors / 2)));
          } else if constexpr (Bits == 5 || Bits == 6) {
            return hn::Max(peak, size(hn::Mul(twice_larger_side<kVectors>(x),
                                              hn::Set(kFloat, 127.0F / (1 << (16 - Bits))))));
          } else {
            return peak;
          }
        }));
  }

  /// Stores `x * factors - shift`, rounded, as the codes. Those of a NaN are arbitrary.
  HWY_INLINE void store(Values factors, int shift, Values scales, int center) const {
    const Values rounder = hn::BitCast(kFloat, hn::Set(kInt, kStartBits));
    HWY_ALIGN float factor[kSize];
    hn::Store(factors, kFloat, factor);
    const auto add = [](Codes a, Codes b) HWY_ATTR { return hn::Add(a, b); };
    const Codes sums = reduce<kSize>(0, add, [&](int block) HWY_ATTR {
      Values x[kVectors];
      load(block, x);
      constexpr int64_t kAheadFloats = 2 * kSize * Block + 16 * kLineLanes;
      prefetch_near(reinterpret_cast<const std::byte*>(x_ + kAheadFloats + block * Block),
                    Block * sizeof(float));
      Codes codes[kVectors];
      Codes sum = hn::Zero(kInt);
      HWY_UNROLL(8) for (int i = 0; i < kVectors; ++i) {
        const Values biased = hn::Add(hn::Mul(x[i], hn::Set(kFloat, factor[block])), rounder);
        codes[i] = hn::Sub(hn::BitCast(kInt, biased), hn::Set(kInt, kStartBits + shift));
        sum = hn::Add(sum, codes[i]);
      }
      store_bytes(codes, out_[block].codes.data());
      return sum;
    });
    const Codes starts = hn::NegMulAdd(sums, hn::Set(kInt, center), hn::Set(kInt, kStartBits));
    scales = hn::And(scales, hn::BitCast(kFloat, hn::Set(kInt, ~3)));
    HWY_ALIGN float ends[4 * kSize];
    hn::StoreInterleaved4(hn::BitCast(kFloat, starts), scales, hn::Mul(scales, hn::Neg(rounder)),
                          hn::Mul(scales, hn::ConvertTo(kFloat, sums)), kFloat, ends);
    for (int64_t i = 0; i < count_; ++i)
      hwy::CopyBytes<16>(ends + 4 * i, reinterpret_cast<std::byte*>(out_ + i) + Block);
  }

 private:
  static constexpr int kVectors = Block / kSize;

  HWY_INLINE void load(int block, Values* x) const {
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) x[i] = hn::LoadU(kFloat, x_ + block * Block + i * kSize);
  }

  HWY_INLINE static void store_bytes(const Codes* codes, int8_t* to) {
    if constexpr (kVectors % 4 == 0) {
      const hn::Repartition<int8_t, decltype(kFloat)> bytes;
      HWY_UNROLL(2) for (int i = 0; i < kVectors; i += 4) {
        hn::StoreU(narrow_four(bytes, codes[i], codes[i + 1], codes[i + 2], codes[i + 3]), bytes,
                   to + i * kSize);
      }
    } else {
      const hn::Rebind<int8_t, decltype(kFloat)> bytes;
      HWY_UNROLL(2)
      for (int i = 0; i < kVectors; ++i)
        hn::StoreU(hn::DemoteTo(bytes, codes[i]), bytes, to + i * kSize);
    }
  }

  HWY_INLINE static Values pair_sums(Values x) { return hn::Add(x, hn::Reverse2(kFloat, x)); }

  /// Gives each lane the sum of every other pair of `Count` vectors. They are folded in half again
  /// and again, so that vectors of every width add in the same order.
  template <int Count, bool Magnitudes>
  HWY_INLINE static Values lane_sums(const Values* x) {
    Values parts[Count];
    HWY_UNROLL(8) for (int i = 0; i < Count; ++i) parts[i] = Magnitudes ? hn::Abs(x[i]) : x[i];
    HWY_UNROLL(3) for (int half = Count / 2; half > 0; half /= 2) {
      HWY_UNROLL(4) for (int i = 0; i < half; ++i) parts[i] = hn::Add(parts[i], parts[i + half]);
    }
    Values sums = parts[0];
#if HWY_MAX_BYTES >= 64
    sums = hn::Add(sums, hn::ConcatLowerUpper(kFloat, sums, sums));
#endif
#if HWY_MAX_BYTES >= 32
    sums = hn::Add(sums, hn::SwapAdjacentBlocks(sums));
#endif
    return pair_sums(sums);
  }

  /// Half of this is the sum of those values that are positive, or else of the negative ones.
  template <int Count>
  HWY_INLINE static Values twice_larger_side(const Values* x) {
    return hn::Add(lane_sums<Count, true>(x), hn::Abs(lane_sums<Count, false>(x)));
  }

  /// Combines the lanes of `of(block)` for each of `Count` blocks, which get equal shares of the
  /// lanes.
  template <int Count, typename Combine, typename Of>
  HWY_INLINE Codes reduce(int block, const Combine& combine, const Of& of) const {
    if (block >= count_) return hn::Zero(kInt);
    if constexpr (Count == 1) {
      return of(block);
    } else {
      const Codes low = reduce<Count / 2>(block, combine, of);
      const Codes high = reduce<Count / 2>(block + Count / 2, combine, of);
      return combine(hn::ConcatEven(kInt, high, low), hn::ConcatOdd(kInt, high, low));
    }
  }

  const float* x_;
  int64_t count_;
  RoundedBlock<Block>* out_;
};

/// With a `step` of zero, each block gets the scale that fits its peak.
template <int Block, int Bits>
HWY_NOINLINE HWY_FLATTEN void convert_blocks(const float* x, int64_t count, float step, int shift,
                                             const PanelLayout& layout, RoundedBlock<Block>* out) {
  using Batch = BlockBatch<Block>;
  const auto set = [](float value) HWY_ATTR { return hn::Set(Batch::kFloat, value); };
  const int center = center_for_dot(layout);
  const auto batch_at = [&](int64_t first) HWY_ATTR {
    return Batch(x + first * Block, count - first, out + first);
  };
  // The next batch's peaks are found while this one's divisions are under way.
  auto peaks = batch_at(0).template peaks<Bits>();
  for (int64_t first = 0; first < count; first += Batch::kSize) {
    const auto factors =
        step == 0 ? hn::Div(set(127), hn::Max(peaks, set(kSmallestPeak))) : set(1 / step);
    const auto scales =
        step == 0 ? hn::Div(peaks, set(127)) : hn::IfThenElse(hn::IsNaN(peaks), peaks, set(step));
    if (first + Batch::kSize < count) peaks = batch_at(first + Batch::kSize).template peaks<Bits>();
    batch_at(first).store(factors, shift, scales, center);
  }
}

template <int Block, int Bits>
void convert_row(const PanelLayout& layout, const float* x, float step, int shift,
                 std::byte* rounded) {
  static_assert(sizeof(RoundedBlock<Block>) == Block + 16);
  auto* out = reinterpret_cast<RoundedBlock<Block>*>(rounded);
  const int64_t piece = layout.group_size % Block == 0 ? layout.columns : layout.group_size;
  for (int64_t first = 0; first < layout.columns; first += piece) {
    const int64_t length = std::min(piece, layout.columns - first);
    convert_blocks<Block, Bits>(x + first, length / Block, step, shift, layout, out);
    out += length / Block;
    if (const int64_t left = length % Block; left > 0) {
      float padded[Block];
      std::fill_n(padded, Block, step * static_cast<float>(shift));  // It gets the code 0.
      std::copy_n(x + first + length - left, left, padded);
      convert_blocks<Block, Bits>(padded, 1, step, shift, layout, out++);
    }
  }
}

inline void round_activations(const PanelLayout& layout, const float* x, float step, int shift,
                              std::byte* rounded) {
  const int bits = layout.level_bits();
  auto* convert = bits == 8 ? convert_row<kShortBlock, 8> : convert_row<kShortBlock, 4>;
  if (layout.block() == kLongBlock) {
    convert = bits == 8   ? convert_row<kLongBlock, 8>
              : bits == 7 ? convert_row<kLongBlock, 7>
              : bits == 6 ? convert_row<kLongBlock, 6>
              : bits == 5 ? convert_row<kLongBlock, 5>
                          : convert_row<kLongBlock, 4>;
  }
  convert(layout, x, step, shift, rounded);
}

inline HWY_FLATTEN float round_token(std::span<const float> x, uint8_t* codes) {
  const int64_t size = std::ssize(x);
  Ints largest = hn::Zero(kI32);  // As integers, among which a NaN is the largest.
  for_each_vector(size, [&](auto load, auto /*store*/) HWY_ATTR {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(load(x.data()))));
  });
  const auto peak = std::bit_cast<float>(hn::ReduceMax(kI32, largest));
  const Floats factor = all(127 / std::max(peak, kSmallestPeak));
  const auto level = [&](Floats values) HWY_ATTR {
    return hn::Add(hn::Mul(values, factor), all(kTokenZeroPoint));
  };
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    Floats levels[4];
    each<4>([&](int v) HWY_ATTR { levels[v] = level(hn::LoadU(kF32, &x[i + v * kLanes])); });
    store_codes(levels, codes + i, kLanes);
  }
  for (; i < size; i += kLanes) {
    const int64_t width = std::min<int64_t>(kLanes, size - i);
    const Floats levels[] = {level(hn::LoadN(kF32, &x[i], width))};
    store_codes(levels, codes + i, width);
  }
  return peak / 127;
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
