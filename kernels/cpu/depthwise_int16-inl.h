// Depthwise convolution from 15-bit codes to 8-bit ones. Its vectors have twice the lanes of the
// float kernel's, and its epilogue converts nothing.
#if defined(TORCHSMASH_DEPTHWISE_INT16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_DEPTHWISE_INT16_INL_H
#undef TORCHSMASH_DEPTHWISE_INT16_INL_H
#else
#define TORCHSMASH_DEPTHWISE_INT16_INL_H
#endif

#include "kernels/cpu/epilogue-inl.h"
#include "kernels/cpu/slide-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

inline HWY_FLATTEN bool make_integer_filter(const float* weights, float input_step,
                                            const Output& out, const IntegerFilter& filter) {
  constexpr float kOne = 0x1p15F;
  constexpr float kLargestSum = kOne - 2 * kMaxTaps;  // The rest is room for rounding.
  const hn::Rebind<int16_t, decltype(kF32)> shorts;
  const int64_t channels = filter.channels;
  for (int64_t next = 0; next < channels; next += kLanes) {
    const int64_t channel = std::min(next, channels - kLanes);
    const auto store = [&](Floats values, int16_t* row) HWY_ATTR {
      hn::StoreU(hn::DemoteTo(shorts, nearest_code(values)), shorts, row + channel);
    };
    const ClampedAffine finish = ClampedAffine::of(out, channel).for_codes(out.codes, channel);
    const Floats gain = hn::Mul(finish.scale, all(input_step * kOne));
    // What a tap adds to the output's code, if its input is the highest.
    const auto reach = [&](int64_t tap) HWY_ATTR {
      return hn::Mul(hn::LoadU(kF32, weights + tap * channels + channel), gain);
    };
    Floats middle = finish.bias;
    Floats spread = all(0);
    Floats largest = all(0);
    for (int64_t tap = 0; tap < filter.taps; ++tap) {
      middle = hn::MulAdd(reach(tap), all(0.5F), middle);
      spread = hn::MulAdd(hn::Abs(reach(tap)), all(0.5F), spread);
      largest = hn::Max(largest, hn::Abs(reach(tap)));
    }
    const Floats peak = hn::Add(hn::Abs(middle), spread);
    const auto unit_for = [](Floats size) HWY_ATTR {
      return hn::Add(hn::Floor(hn::Mul(size, all(kOne / kLargestSum))), all(1));
    };
    const Floats unit = hn::Max(unit_for(peak), unit_for(largest));
    if (!hn::AllTrue(kF32, hn::And(hn::IsFinite(peak), hn::Lt(unit, all(kOne))))) return false;
    const Floats units_per_code = hn::Div(all(kOne), unit);
    for (int64_t tap = 0; tap < filter.taps; ++tap)
      store(hn::Mul(reach(tap), units_per_code), filter.weights + tap * channels);
    store(hn::Mul(finish.bias, units_per_code), filter.starts());
    store(unit, filter.units());
    store(clamp(finish.low, all(0), all(255)), filter.lows());
    store(hn::Max(finish.high, all(0)), filter.highs());
  }
  return true;
}

template <int Taps, int Stride, bool IsInside>
HWY_NOINLINE HWY_FLATTEN void slide_int16(const WindowsOf<int16_t>& windows, int64_t first,
                                          const IntegerFilter filter, uint8_t* codes) {
  const int64_t count = IsInside ? kStrip : windows.outputs - first;
  const auto load = [](const int16_t* row, int64_t channel)
                        HWY_ATTR { return hn::LoadU(kI16, row + channel); };
  const auto start = [&](int64_t channel) HWY_ATTR { return load(filter.starts(), channel); };
  const auto finish = [&](int64_t channel, const Shorts(&sums)[kStrip]) HWY_ATTR
      __attribute__((always_inline)) {
        const Shorts unit = load(filter.units(), channel);
        const Shorts low = load(filter.lows(), channel);
        const Shorts high = load(filter.highs(), channel);
        const auto code = [&](int i) HWY_ATTR {
          return hn::Min(hn::Max(hn::MulFixedPoint15(sums[i], unit), low), high);
        };
        const hn::Half<decltype(kU8)> half;
        uint8_t* to = codes + first * filter.channels + channel;
        HWY_UNROLL(4) for (int i = 0; i < kStrip; i += 2, to += 2 * filter.channels) {
          const Bytes both = hn::OrderedDemote2To(kU8, code(i), code(i + 1));
          if (i < count) hn::StoreU(hn::LowerHalf(half, both), half, to);
          if (i + 1 < count) hn::StoreU(hn::UpperHalf(half, both), half, to + filter.channels);
        }
      };
  slide<Taps, Stride, IsInside>(windows, first, start, finish);
}

inline void depthwise_int16(const WindowsOf<int16_t>& windows, const IntegerFilter& filter,
                            uint8_t* codes) {
  for_each_strip(windows, [&]<int Taps, int Stride, bool IsInside>(int64_t first) HWY_ATTR {
    slide_int16<Taps, Stride, IsInside>(windows, first, filter, codes);
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
