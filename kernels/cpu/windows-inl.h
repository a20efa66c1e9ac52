// Depthwise convolution of a channels-last image in float, and pooling.
#if defined(TORCHSMASH_WINDOWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_WINDOWS_INL_H
#undef TORCHSMASH_WINDOWS_INL_H
#else
#define TORCHSMASH_WINDOWS_INL_H
#endif

#include <cmath>

#include "kernels/cpu/decoders-inl.h"
#include "kernels/cpu/slide-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

inline void decode_taps(const Panels& weight, float* values) {
  const PanelLayout& layout = weight.layout;
  HWY_ALIGN PanelColumn columns[kMaxDecodedColumns];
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

/// Returns where a strip's sums wait for their epilogue.
HWY_INLINE Rows<float> sums_for(const Windows& windows, const Output& out) {
  return {out.y == nullptr ? windows.sums : out.y, out.stride};
}

template <int Taps, int Stride, bool IsInside>
HWY_NOINLINE HWY_FLATTEN void slide_floats(const Windows& windows, int64_t first,
                                           const Output& line) {
  const Output out = line.narrowed(line.rows, first);
  const int64_t count = IsInside ? kStrip : std::min<int64_t>(kStrip, windows.outputs - first);
  const bool finishes = ClampedAffine::suits(out) && out.y != nullptr;
  const Rows<float> y = sums_for(windows, out);
  const auto start = [](int64_t /*channel*/) HWY_ATTR { return all(0); };
  const auto finish = [&](int64_t channel, Floats(&sums)[kStrip]) HWY_ATTR
      __attribute__((always_inline)) {
        if (finishes) {
          const ClampedAffine epilogue = ClampedAffine::of(out, channel);
          HWY_UNROLL(8) for (Floats& sum : sums) sum = epilogue(sum);
        }
        store_strip(
            sums, count,
            [=](Floats sum, float* to) HWY_ATTR { hn::StoreU(sum, kF32, to + channel); }, y);
      };
  slide<Taps, Stride, IsInside>(windows, first, start, finish);
  if (!finishes) finish_sums({y.data, y.stride}, count, out);
}

inline void depthwise(const Windows& windows, const Output& out) {
  if (slides(windows.taps, windows.stride, windows.dilation) && windows.channels >= kLanes) {
    return for_each_strip(
        windows, [&]<int Taps, int Stride, bool IsInside>(int64_t first)
                     HWY_ATTR { slide_floats<Taps, Stride, IsInside>(windows, first, out); });
  }
  const auto add = [](Floats sum, Floats x, Floats weights)
                       HWY_ATTR { return add_tap(x, weights, sum); };
  for (int64_t first = 0; first < windows.outputs; first += kStrip) {
    const Output strip = out.narrowed(out.rows, first);
    const Rows<float> sums = sums_for(windows, strip);
    reduce_strip(windows, first, 0, add, sums);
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
