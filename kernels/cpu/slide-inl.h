// The inner loop of the depthwise convolutions, for floats and for 16-bit integers.
#if defined(TORCHSMASH_SLIDE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_SLIDE_INL_H
#undef TORCHSMASH_SLIDE_INL_H
#else
#define TORCHSMASH_SLIDE_INL_H
#endif

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

HWY_INLINE Floats add_tap(Floats x, Floats weights, Floats sum) {
  return hn::MulAdd(x, weights, sum);
}

/// The weights are fractions of 2^15.
HWY_INLINE Shorts add_tap(Shorts x, Shorts weights, Shorts sum) {
  return hn::Add(sum, hn::MulFixedPoint15(x, weights));
}

/// The pixels that a strip's windows cover along a line.
constexpr int strip_pixels(int taps, int stride) { return (kStrip - 1) * stride + taps; }

/// Sums the windows of the strip that starts at output `first`, with one load of each pixel. For
/// each vector of channels, it calls `finish(channel, sums)` with sums that began at
/// `start(channel)`. With `IsInside`, no window reaches into the padding.
template <int Taps, int Stride, bool IsInside, typename Value, typename Start, typename Finish>
HWY_INLINE void slide(const WindowsOf<Value>& windows, int64_t first, const Start& start,
                      const Finish& finish) {
  constexpr hn::Repartition<Value, decltype(kF32)> kTag;
  using Vector = hn::Vec<decltype(kTag)>;
  constexpr int64_t kWidth = hn::MaxLanes(kTag);
  constexpr int kPixels = strip_pixels(Taps, Stride);
  const int64_t channels = windows.channels;
  const int64_t left = first * Stride - windows.padding;
  const Range inside = {-left, windows.width - left};
  const auto lines = windows.lines;
  for (int64_t next = 0; next < channels; next += kWidth) {
    const int64_t channel = std::min(next, channels - kWidth);  // The last vector may overlap.
    Vector sums[kStrip];
    HWY_UNROLL(8) for (Vector& sum : sums) sum = start(channel);
    for (const auto& line : lines) {
      Vector weights[Taps];
      HWY_UNROLL(8)
      for (int tap = 0; tap < Taps; ++tap)
        weights[tap] = hn::LoadU(kTag, line.weights + tap * channels + channel);
      const Value* const pixels = line.x;
      int64_t at = left * channels + channel;
      HWY_UNROLL(32)
      for (int pixel = 0; pixel < kPixels; ++pixel, at += channels) {
        // Otherwise each pixel's address would get a register, and spill.
        asm volatile("" : "+r"(at));
        if (!IsInside && HWY_UNLIKELY(pixel < inside.begin || pixel >= inside.end)) continue;
        const Vector x = hn::LoadU(kTag, pixels + at);
        HWY_UNROLL(8) for (int i = 0; i < kStrip; ++i) {
          const int tap = pixel - i * Stride;
          if (tap < 0 || tap >= Taps) continue;
          sums[i] = add_tap(x, weights[tap], sums[i]);
          fence(sums[i]);
        }
      }
    }
    finish(channel, sums);
  }
}

/// Calls `visit.operator()<Taps, Stride, IsInside>(first)` for each strip. A strip that is inside
/// is also whole. Needs `slides`.
template <typename Value, typename Visit>
HWY_INLINE void for_each_strip(const WindowsOf<Value>& windows, const Visit& visit) {
  const auto sweep = [&]<int Taps, int Stride>() HWY_ATTR {
    for (int64_t first = 0; first < windows.outputs; first += kStrip) {
      const int64_t left = first * Stride - windows.padding;
      if (left >= 0 && left + strip_pixels(Taps, Stride) <= windows.width &&
          first + kStrip <= windows.outputs) {
        visit.template operator()<Taps, Stride, true>(first);
      } else {
        visit.template operator()<Taps, Stride, false>(first);
      }
    }
  };
  if (windows.taps == 7) return sweep.template operator()<7, 1>();
  with_count<2>(windows.stride, [&]<int Stride>() HWY_ATTR {
    if (windows.taps == 3) return sweep.template operator()<3, Stride>();
    sweep.template operator()<5, Stride>();
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
