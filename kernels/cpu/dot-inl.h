// Exact sums of unsigned codes times signed activations, four to a 32-bit lane.
#if defined(TORCHSMASH_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_DOT_INL_H
#undef TORCHSMASH_DOT_INL_H
#else
#define TORCHSMASH_DOT_INL_H
#endif

#include "kernels/cpu/outputs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The bits of 1.5 * 2^23; see `RoundedBlock`.
constexpr int32_t kStartBits = 0x4B400000;

/// What an integer sum starts from if it is converted on its own.
constexpr int32_t kNoStart = 0;

/// Makes the levels of a table unsigned.
constexpr int kTableCenter = 128;

HWY_INLINE Shorts pair_products(Bytes codes, SignedBytes levels) {
  return hn::SatWidenMulPairwiseAdd(kI16, codes, levels);
}

HWY_INLINE Ints widened(Shorts sums, int16_t factor = 1) {
  return hn::WidenMulPairwiseAdd(kI32, sums, hn::Set(kI16, factor));
}

#ifdef TORCHSMASH_ADDS_VNNI
constexpr bool kAddsVnni = true;

/// Adds four products to each lane. The compiler does not know that this target has VNNI.
HWY_INLINE Ints add_quads(Bytes a, SignedBytes b, Ints sum) {
#if HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#endif
  return sum;
}
#else
constexpr bool kAddsVnni = false;

HWY_INLINE Ints add_quads(Bytes a, SignedBytes b, Ints sum) {
  return hn::SumOfMulQuadAccumulate(kI32, a, b, sum);
}
#endif

/// Whether the byte multiply gives saturating 16-bit sums of pairs, as on x86 without VNNI.
#if (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3) && !defined(TORCHSMASH_ADDS_VNNI)
constexpr bool kSumsPairs = true;

/// Returns the width of code for which `Dot` is compiled, to serve `bits`. Activations that have
/// the headroom of `RoundedBlock` let wider codes take a faster `Dot`.
constexpr int dot_bits(int bits, bool has_headroom) {
  if (has_headroom) return bits <= 6 ? 4 : bits == 7 ? 5 : 7;
  return bits <= 4 ? 4 : bits == 5 ? 5 : bits < 8 ? 7 : 8;
}

/// For x86 without VNNI, whose byte multiply gives 16-bit sums of pairs. Those of 4-bit codes last
/// a whole block, as 8 quads x 2 x 15 x 128 < 32767, and those of 5-bit codes half of one. Those
/// of 7-bit codes are widened at once. A full byte would saturate them, so it goes in as two
/// nibbles.
template <int Bits>
class Dot {
 public:
  static constexpr int kBias = 0;
  static constexpr int kRegisters = Bits == 8 ? 2 : 1;

  HWY_INLINE Dot() : low_(hn::Zero(kI16)), high_(low_), wide_(hn::Zero(kI32)) {}

  HWY_INLINE void start(const int32_t* value) {
    start_ = value;
    if (Bits == 7) wide_ = hn::Set(kI32, *value);
  }

  /// Takes at most eight calls. A `quad` of 0 marks the first, which saves an addition.
  HWY_INLINE void add(int quad, Bytes codes, SignedBytes x) {
    const auto pairs = pair_products(Bits == 8 ? hn::And(codes, hn::Set(kU8, 15)) : codes, x);
    if constexpr (Bits == 7) {
      wide_ = hn::Add(wide_, widened(pairs));
      return pin(wide_);
    }
    const bool starts_again = Bits == 5 && quad == 4;
    if (starts_again) wide_ = widened(low_);
    low_ = quad == 0 || starts_again ? pairs : hn::Add(low_, pairs);
    pin(low_);
    if constexpr (Bits == 8) {
      const auto upper = pair_products(hn::ShiftRight<4>(codes), x);
      high_ = quad == 0 ? upper : hn::Add(high_, upper);
      pin(high_);
    }
  }

  HWY_INLINE void fence_sums() { Bits == 7 ? fence(wide_) : fence(low_); }

  HWY_INLINE Ints total() const {
    if constexpr (Bits == 7) return wide_;
    const Ints sum = hn::Add(widened(low_), hn::Set(kI32, *start_));
    if constexpr (Bits == 5) return hn::Add(sum, wide_);
    return Bits == 8 ? hn::Add(sum, widened(high_, 16)) : sum;
  }

 private:
  const int32_t* start_ = nullptr;
  Shorts low_;
  Shorts high_;
  Ints wide_;
};

#else
constexpr bool kSumsPairs = false;

constexpr int dot_bits(int bits, bool /*has_headroom*/) { return HWY_ARCH_ARM && bits < 8 ? 7 : 8; }

/// One instruction for each quad with VNNI or NEON's dot products.
template <int Bits>
class Dot {
 public:
  /// What is taken from each code, since NEON multiplies signed bytes only by signed ones.
  static constexpr int kBias = HWY_ARCH_ARM && Bits == 8 ? 128 : 0;
  static constexpr int kRegisters = 1;

  // An implicit constructor would be compiled for no instruction set.
  HWY_INLINE Dot() : sum_(hn::Zero(kI32)) {}

  HWY_INLINE void start(const int32_t* value) { sum_ = hn::Set(kI32, *value); }

  HWY_INLINE void add(int /*quad*/, Bytes codes, SignedBytes x) {
    if constexpr (HWY_ARCH_ARM) {
      sum_ = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kI8, hn::Xor(codes, hn::Set(kU8, kBias))),
                                        x, sum_);
    } else {
      sum_ = add_quads(codes, x, sum_);
    }
    pin(sum_);
  }

  HWY_INLINE void fence_sums() { fence(sum_); }
  HWY_INLINE Ints total() const { return sum_; }

 private:
  Ints sum_;
};

#endif

/// What each product must be lessened by, in activations, beside any zero point or offset.
constexpr int center_for_dot(const PanelLayout& layout) {
  const int center = layout.levels == Levels::kTable ? kTableCenter : layout.center;
  return center - (layout.level_bits() == 8 ? Dot<8>::kBias : 0);
}

/// The four activations from `codes` on, in every lane.
HWY_INLINE SignedBytes broadcast_quad(const int8_t* codes) {
  int32_t quad = 0;
  hwy::CopyBytes<4>(codes, &quad);
  return hn::BitCast(kI8, hn::Set(kI32, quad));
}

/// Converts integer sums that began at a block's `start`, and multiplies them by its scale.
HWY_INLINE Floats scaled_sums(Ints sums, Floats scale, [[maybe_unused]] Floats undo) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(hn::BitCast(kF32, sums), scale, undo);
#else
  return hn::Mul(hn::ConvertTo(kF32, hn::Sub(sums, hn::Set(kI32, kStartBits))), scale);
#endif
}

/// `total` plus a block's integer sums, which began at `x.start`, times both scales.
template <int Block>
HWY_INLINE Floats add_scaled(Ints sums, const RoundedBlock<Block>& x, Floats scale, Floats total) {
  return hn::MulAdd(scaled_sums(sums, all(x.scale), all(x.undo)), scale, total);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
