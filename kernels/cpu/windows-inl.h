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
  for (int64_t first = 0; first < windows.outputs; first += kStrip) {
    const Output strip = out.narrowed(out.rows, first);
    const Rows<float> sums = sums_for(windows, strip);
    sum_strip(windows, first, sums);
    finish_sums({sums.data, sums.stride}, std::min<int64_t>(kStrip, windows.outputs - first),
                strip);
  }
}

/// Pools `Count` vectors of channels. In each line, the window's pixels start within `floats`.
template <int Count, typename Load, typename Store>
HWY_INLINE void pool_vectors(const Windows& windows, Range floats, const Load& load,
                             const Store& store) {
  Floats best[Count];
  each<Count>([&](int v) HWY_ATTR { best[v] = all(-INFINITY); });
  const auto visit = [&](const auto& take) HWY_ATTR __attribute__((always_inline)) {
    for (const Windows::Line& line : windows.lines) {
      HWY_UNROLL(1)
      for (int64_t at = floats.begin; at < floats.end; at += windows.dilation * windows.channels) {
        Floats x[Count];
        each<Count>([&](int v) HWY_ATTR { x[v] = load(line.x + at + v * kLanes); });
        take(x);
      }
    }
  };
  auto has_nan = hn::MaskFalse(kF32);
  visit([&](const Floats(&x)[Count]) HWY_ATTR {
    each<Count>([&](int v) HWY_ATTR { best[v] = hn::Max(best[v], x[v]); });
    each<(Count + 1) / 2>([&](int v) HWY_ATTR {
      has_nan = hn::Or(has_nan, hn::IsEitherNaN(x[v], x[Count - 1 - v]));
    });
  });
  if (HWY_UNLIKELY(!hn::AllFalse(kF32, has_nan))) {
    visit([&](const Floats(&x)[Count]) HWY_ATTR {
      each<Count>([&](int v)
                      HWY_ATTR { best[v] = hn::IfThenElse(hn::IsNaN(x[v]), x[v], best[v]); });
    });
  }
  each<Count>([&](int v) HWY_ATTR { store(best[v], v * kLanes); });
}

inline HWY_FLATTEN void max_pool(const Windows& windows, float* y) {
  constexpr int kMost = 4;
  const int64_t channels = windows.channels;
  const int64_t whole = channels / (kMost * kLanes) * (kMost * kLanes);
  for (int64_t output = 0; output < windows.outputs; ++output, y += channels) {
    int64_t left = output * windows.stride - windows.padding;
    const int64_t end = std::min(windows.width, left + (windows.taps - 1) * windows.dilation + 1);
    while (left < 0) left += windows.dilation;
    const auto floats_from = [&](int64_t channel) {
      return Range{left * channels + channel, end * channels};
    };
    for (int64_t first = 0; first < whole; first += int64_t{kMost} * kLanes) {
      pool_vectors<kMost>(
          windows, floats_from(first), [](const float* x) HWY_ATTR { return hn::LoadU(kF32, x); },
          [&](Floats best, int64_t at) HWY_ATTR { hn::StoreU(best, kF32, y + first + at); });
    }
    for_each_vector(channels - whole, [&](auto load, auto store) HWY_ATTR {
      pool_vectors<1>(windows, floats_from(whole), load,
                      [&](Floats best, int64_t /*at*/) HWY_ATTR { store(best, y + whole); });
    });
  }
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
