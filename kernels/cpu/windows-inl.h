// Depthwise convolution of a channels-last image in float.
#if defined(TORCHSMASH_WINDOWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_WINDOWS_INL_H
#undef TORCHSMASH_WINDOWS_INL_H
#else
#define TORCHSMASH_WINDOWS_INL_H
#endif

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

/// Sums the windows of the strip that starts at output `first`, for any geometry.
HWY_INLINE void sum_strip(const Windows& windows, int64_t first, Rows<float> y) {
  const int64_t channels = windows.channels;
  for_each_vector(channels, [&](auto load, auto store) HWY_ATTR {
    Floats results[kStrip];
    HWY_UNROLL(8) for (Floats& result : results) result = all(0);
    for (const Windows::Line& line : windows.lines) {
      for (int64_t tap = 0; tap < windows.taps; ++tap) {
        const Floats weights = load(line.weights + tap * channels);
        int64_t pixel = first * windows.stride - windows.padding + tap * windows.dilation;
        HWY_UNROLL(8) for (int i = 0; i < kStrip; ++i, pixel += windows.stride) {
          if (static_cast<uint64_t>(pixel) < static_cast<uint64_t>(windows.width))
            results[i] = add_tap(load(line.x + pixel * channels), weights, results[i]);
        }
      }
    }
    store_strip(results, windows.outputs - first, store, y);
  });
}

/// Returns where a strip's sums wait for their epilogue.
template <typename Value>
HWY_INLINE Rows<float> sums_for(const WindowsOf<Value>& windows, const Output& out) {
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
  for (int64_t first = 0; first < windows.outputs; first += kStrip) {
    const Output strip = out.narrowed(out.rows, first);
    const Rows<float> sums = sums_for(windows, strip);
    sum_strip(windows, first, sums);
    finish_sums({sums.data, sums.stride}, std::min<int64_t>(kStrip, windows.outputs - first),
                strip);
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
