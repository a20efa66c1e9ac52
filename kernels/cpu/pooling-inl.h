// Pooling of a channels-last image of floats or of byte codes.
#if defined(TORCHSMASH_POOLING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_POOLING_INL_H
#undef TORCHSMASH_POOLING_INL_H
#else
#define TORCHSMASH_POOLING_INL_H
#endif

#include <cmath>

#include "kernels/cpu/windows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

HWY_INLINE Floats load_channels(const float* x, int64_t width) {
  return width == kLanes ? hn::LoadU(kF32, x) : hn::LoadN(kF32, x, width);
}

HWY_INLINE Ints load_channels(const uint8_t* x, int64_t width) {
  const hn::Rebind<uint8_t, decltype(kF32)> quarter;
  return hn::PromoteTo(kI32,
                       width == kLanes ? hn::LoadU(quarter, x) : hn::LoadN(quarter, x, width));
}

/// The part of one window that lies within the image.
template <typename Value>
class PoolingWindow {
 public:
  HWY_INLINE PoolingWindow(const WindowsOf<Value>& windows, const Pooling& pooling, int64_t output)
      : lines_(windows.lines), step_(windows.dilation * windows.channels) {
    int64_t left = output * windows.stride - windows.padding;
    const int64_t end = std::min(windows.width, left + (windows.taps - 1) * windows.dilation + 1);
    while (left < 0) left += windows.dilation;
    places_ = {left * windows.channels, end * windows.channels};
    const int64_t pixels = pooling.takes_max ? 1 : (end - left) * std::ssize(lines_);
    zero_ = static_cast<int>(pixels * pooling.zero_point);
    factor_ = 1 / static_cast<float>(pooling.divisor != 0 ? pooling.divisor : pixels);
  }

  /// Pools `Count` vectors of `width` channels each, from the channel `first` on.
  template <bool TakesMax, int Count>
  HWY_INLINE void pool(int64_t first, int64_t width, float* y) const {
    Vector all_taps[Count];
    each<Count>([&](int v) HWY_ATTR {
      all_taps[v] = hn::Zero(hn::DFromV<Vector>());
      if constexpr (TakesMax && kHasFloats) all_taps[v] = all(-INFINITY);
    });
    auto has_nan = hn::MaskFalse(kF32);
    visit<Count>(first, width, [&](const Vector(&x)[Count]) HWY_ATTR {
      each<Count>([&](int v) HWY_ATTR {
        all_taps[v] = TakesMax ? hn::Max(all_taps[v], x[v]) : hn::Add(all_taps[v], x[v]);
      });
      if constexpr (TakesMax && kHasFloats) {
        each<(Count + 1) / 2>([&](int v) HWY_ATTR {
          has_nan = hn::Or(has_nan, hn::IsEitherNaN(x[v], x[Count - 1 - v]));
        });
      }
    });
    if constexpr (TakesMax && kHasFloats) {
      if (HWY_UNLIKELY(!hn::AllFalse(kF32, has_nan))) {
        visit<Count>(first, width, [&](const Floats(&x)[Count]) HWY_ATTR {
          each<Count>([&](int v) HWY_ATTR {
            all_taps[v] = hn::IfThenElse(hn::IsNaN(x[v]), x[v], all_taps[v]);
          });
        });
      }
    }
    each<Count>([&](int v) HWY_ATTR {
      const Floats result =
          TakesMax ? levels(all_taps[v]) : hn::Mul(levels(all_taps[v]), all(factor_));
      width == kLanes ? hn::StoreU(result, kF32, y + first + v * kLanes)
                      : hn::StoreN(result, kF32, y + first, width);
    });
  }

 private:
  static constexpr bool kHasFloats = std::is_same_v<Value, float>;
  using Vector = std::conditional_t<kHasFloats, Floats, Ints>;

  HWY_INLINE Floats levels(Vector x) const {
    if constexpr (kHasFloats) {
      return x;
    } else {
      return hn::ConvertTo(kF32, hn::Sub(x, hn::Set(kI32, zero_)));
    }
  }

  template <int Count, typename Take>
  HWY_INLINE void visit(int64_t first, int64_t width, const Take& take) const {
    for (const auto& line : lines_) {
      HWY_UNROLL(1) for (int64_t at = places_.begin; at < places_.end; at += step_) {
        Vector x[Count];
        each<Count>(
            [&](int v) HWY_ATTR { x[v] = load_channels(line.x + at + first + v * kLanes, width); });
        take(x);
      }
    }
  }

  std::span<const typename WindowsOf<Value>::Line> lines_;
  int64_t step_;
  Range places_;  ///< Where its pixels start in each line.
  int zero_;      ///< What a window of zero points gives.
  float factor_;
};

template <bool TakesMax, typename Value>
HWY_NOINLINE HWY_FLATTEN void pool_strip(const WindowsOf<Value>& windows, const Pooling& pooling,
                                         Range outputs, Rows<float> y) {
  constexpr int kMost = 4;
  const int64_t channels = windows.channels;
  for (int64_t output = outputs.begin; output < outputs.end; ++output) {
    const PoolingWindow<Value> window(windows, pooling, output);
    float* const to = y[output - outputs.begin];
    int64_t first = 0;
    for (; first + int64_t{kMost} * kLanes <= channels; first += int64_t{kMost} * kLanes)
      window.template pool<TakesMax, kMost>(first, kLanes, to);
    for (; first < channels; first += kLanes)
      window.template pool<TakesMax, 1>(first, std::min<int64_t>(kLanes, channels - first), to);
  }
}

template <typename Value>
void pool(const WindowsOf<Value>& windows, const Pooling& pooling, const Output& out) {
  for (int64_t first = 0; first < windows.outputs; first += kStrip) {
    const Range outputs = {first, std::min<int64_t>(first + kStrip, windows.outputs)};
    const Output strip = out.narrowed(out.rows, first);
    const Rows<float> sums = sums_for(windows, strip);
    pooling.takes_max ? pool_strip<true>(windows, pooling, outputs, sums)
                      : pool_strip<false>(windows, pooling, outputs, sums);
    if (out.epilogue.scales != nullptr || out.codes.data != nullptr)
      finish_sums({sums.data, sums.stride}, outputs.end - first, strip);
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
