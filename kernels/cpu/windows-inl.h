// Depthwise convolution and max pooling of a channels-last image. Each input meets few weights, so
// quantizing the inputs would cost more than it saves, and all is float.
#if defined(TORCHSMASH_WINDOWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_WINDOWS_INL_H
#undef TORCHSMASH_WINDOWS_INL_H
#else
#define TORCHSMASH_WINDOWS_INL_H
#endif

#include <cmath>

#include "kernels/cpu/decoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

inline void decode_taps(const Panels& weight, float* values) {
  const PanelLayout& layout = weight.layout;
  HWY_ALIGN PanelColumn columns[kMaxTaps];
  for (int64_t panel = 0; panel < layout.panels(); ++panel) {
    with_decoder(layout, [&]<typename Decoder>() HWY_ATTR {
      Decoder decoder(weight);
      decoder.start(panel);
      decode_into(decoder, layout.blocks(), columns);
    });
    const int64_t first = panel * kPanelRows;
    for (int64_t tap = 0; tap < layout.columns; ++tap) {
      const int64_t column =
          tap / layout.group_size * layout.padded_group() + tap % layout.group_size;
      std::copy_n(columns[column].data(), std::min(kPanelRows, layout.rows - first),
                  values + tap * layout.rows + first);
    }
  }
}

/// Stores the first `count` of a strip's vectors.
template <typename Store>
HWY_INLINE void store_strip(const Floats* strip, int64_t count, const Store& store, Rows<float> y) {
  HWY_UNROLL(8) for (int i = 0; i < kStrip; ++i) {
    if (i < count) store(strip[i], y[i]);
  }
}

/// Reduces the windows of the strip that starts at output `first`, for any geometry.
/// `take(result, x, weights)` gets a function that loads the tap's weights.
template <typename Take>
HWY_INLINE void reduce_strip(const Windows& windows, int64_t first, float initial, const Take& take,
                             Rows<float> y) {
  const int64_t channels = windows.channels;
  for_each_vector(channels, [&](auto load, auto store) HWY_ATTR {
    Floats results[kStrip];
    HWY_UNROLL(8) for (Floats& result : results) result = all(initial);
    for (const Windows::Line& line : windows.lines) {
      for (int64_t tap = 0; tap < windows.taps; ++tap) {
        const Floats weights =
            line.weights == nullptr ? all(0) : load(line.weights + tap * channels);
        int64_t pixel = first * windows.stride - windows.padding + tap * windows.dilation;
        HWY_UNROLL(8) for (int i = 0; i < kStrip; ++i, pixel += windows.stride) {
          if (static_cast<uint64_t>(pixel) < static_cast<uint64_t>(windows.width))
            results[i] = take(results[i], load(line.x + pixel * channels), weights);
        }
      }
    }
    store_strip(results, windows.outputs - first, store, y);
  });
}

/// The pixels that a strip's windows cover along a line.
constexpr int strip_pixels(int taps, int stride) { return (kStrip - 1) * stride + taps; }

/// Computes a strip's sums with one load of each pixel, which all the windows over it share. With
/// `IsInside`, no window reaches into the padding, and the strip is whole.
template <int Taps, int Stride, bool IsInside>
HWY_NOINLINE void slide(const Windows& windows, int64_t first, Rows<float> y) {
  const int64_t channels = windows.channels;
  const int64_t left = first * Stride - windows.padding;
  const Range inside = {-left, windows.width - left};
  const int64_t count = IsInside ? kStrip : windows.outputs - first;
  const std::span<const Windows::Line> lines = windows.lines;
  for (int64_t next = 0; next < channels; next += kLanes) {
    const int64_t channel = std::min(next, channels - kLanes);  // The last vector may overlap.
    Floats sums[kStrip];
    HWY_UNROLL(8) for (Floats& sum : sums) sum = hn::Zero(kF32);
    for (const Windows::Line& line : lines) {
      Floats weights[Taps];
      HWY_UNROLL(8)
      for (int tap = 0; tap < Taps; ++tap)
        weights[tap] = hn::LoadU(kF32, line.weights + tap * channels + channel);
      const float* const pixels = line.x;
      int64_t at = left * channels + channel;
      HWY_UNROLL(32)
      for (int pixel = 0; pixel < strip_pixels(Taps, Stride); ++pixel, at += channels) {
        asm volatile(
            ""
            : "+r"(at));  // Otherwise each pixel's address would get a register, and spill.
        if (!IsInside && HWY_UNLIKELY(pixel < inside.begin || pixel >= inside.end)) continue;
        const Floats x = hn::LoadU(kF32, pixels + at);
        HWY_UNROLL(8) for (int i = 0; i < kStrip; ++i) {
          const int tap = pixel - i * Stride;
          if (tap < 0 || tap >= Taps) continue;
          sums[i] = hn::MulAdd(x, weights[tap], sums[i]);
          fence(sums[i]);
        }
      }
    }
    store_strip(
        sums, count, [=](Floats sum, float* to) HWY_ATTR { hn::StoreU(sum, kF32, to + channel); },
        y);
  }
}

template <int Taps, int Stride>
void slide_strip(const Windows& windows, int64_t first, Rows<float> y) {
  const int64_t left = first * Stride - windows.padding;
  const bool is_inside = left >= 0 && left + strip_pixels(Taps, Stride) <= windows.width &&
                         first + kStrip <= windows.outputs;
  (is_inside ? slide<Taps, Stride, true> : slide<Taps, Stride, false>)(windows, first, y);
}

inline HWY_NOINLINE void sum_strip(const Windows& windows, int64_t first, Rows<float> y) {
  const auto add = [](Floats sum, Floats x, Floats weights)
                       HWY_ATTR { return hn::MulAdd(x, weights, sum); };
  reduce_strip(windows, first, 0, add, y);
}

inline void depthwise(const Windows& windows, const Output& out) {
  auto* sum = sum_strip;
  if (windows.dilation == 1 && windows.stride <= 2 && windows.channels >= kLanes) {
    const bool is_dense = windows.stride == 1;
    if (windows.taps == 3) sum = is_dense ? slide_strip<3, 1> : slide_strip<3, 2>;
    if (windows.taps == 5) sum = is_dense ? slide_strip<5, 1> : slide_strip<5, 2>;
    if (windows.taps == 7 && is_dense) sum = slide_strip<7, 1>;
  }
  for (int64_t first = 0; first < windows.outputs; first += kStrip) {
    const Output strip = out.narrowed(out.rows, first);
    const Rows<float> sums = {out.y == nullptr ? windows.sums : strip.y, strip.stride};
    sum(windows, first, sums);
    finish_sums({sums.data, sums.stride}, std::min<int64_t>(kStrip, windows.outputs - first),
                strip);
  }
}

inline void max_pool(const Windows& windows, float* y) {
  const auto larger = [](Floats best, Floats x, Floats /*weights*/) HWY_ATTR {
    return hn::IfThenElse(hn::Or(hn::Gt(x, best), hn::IsNaN(x)), x, best);
  };
  for (int64_t first = 0; first < windows.outputs; first += kStrip)
    reduce_strip(windows, first, -INFINITY, larger,
                 {y + first * windows.channels, windows.channels});
}

inline void max_of_codes(const uint8_t* x, std::span<const int64_t> starts,
                         std::span<const int64_t> taps, int64_t channels, uint8_t* y) {
  constexpr int64_t kBytes = int64_t{4} * kLanes;
  for (const int64_t start : starts) {
    for (int64_t first = 0; first < channels; first += kBytes) {
      const int64_t count = std::min(kBytes, channels - first);
      Bytes best = hn::Zero(kU8);
      for (const int64_t tap : taps) {
        const uint8_t* const pixel = x + start + tap + first;
        best =
            hn::Max(best, count == kBytes ? hn::LoadU(kU8, pixel) : hn::LoadN(kU8, pixel, count));
      }
      count == kBytes ? hn::StoreU(best, kU8, y) : hn::StoreN(best, kU8, y, count);
      y += count;
    }
  }
}

inline void sum_rows(const float* x, int64_t count, int64_t width, float factor, float* y) {
  constexpr int kWays = 4;
  for_each_vector(width, [&](auto load, auto store) HWY_ATTR {
    Floats sums[kWays] = {all(0), all(0), all(0), all(0)};
    int64_t row = 0;
    for (; row + kWays <= count; row += kWays) {
      HWY_UNROLL(4)
      for (int i = 0; i < kWays; ++i) sums[i] = hn::Add(sums[i], load(x + (row + i) * width));
    }
    for (; row < count; ++row) sums[0] = hn::Add(sums[0], load(x + row * width));
    store(hn::Mul(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])), all(factor)), y);
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
