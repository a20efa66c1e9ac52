// Depthwise convolution of a channels-last image. Its weights are few and each input meets few of
// them, so rounding the inputs would cost more than it saves: a panel is decoded, and all is float.
#if defined(TORCHSMASH_DEPTHWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_DEPTHWISE_INL_H
#undef TORCHSMASH_DEPTHWISE_INL_H
#else
#define TORCHSMASH_DEPTHWISE_INL_H
#endif

#include "kernels/cpu/decoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The sums of `Positions` windows over the channels of one panel, from `x` on.
template <int Positions>
HWY_INLINE void add_windows(const PanelColumn* weights, const float* x, const int64_t* starts,
                            std::span<const int64_t> taps, const PanelColumn& bias,
                            PanelColumn* results) {
  constexpr int kVectors = 2;
  for (int lane = 0; lane < kPanelRows; lane += kVectors * kLanes) {
    Floats sums[Positions][kVectors];
    HWY_UNROLL(4) for (int i = 0; i < Positions; ++i) {
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v) sums[i][v] = hn::LoadU(kF32, &bias[lane + kLanes * v]);
    }
    for (size_t tap = 0; tap < taps.size(); ++tap) {
      HWY_UNROLL(4) for (int i = 0; i < Positions; ++i) {
        HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) {
          const int channel = lane + kLanes * v;
          sums[i][v] = hn::MulAdd(hn::Load(kF32, &weights[tap][channel]),
                                  hn::LoadU(kF32, x + starts[i] + taps[tap] + channel), sums[i][v]);
        }
      }
    }
    HWY_UNROLL(4) for (int i = 0; i < Positions; ++i) {
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v)
        hn::Store(sums[i][v], kF32, &results[i][lane + kLanes * v]);
    }
  }
}

inline void depthwise(const Panels& weight, const Windows& windows, const Output& out) {
  constexpr int kMaxPositions = 4;
  const PanelLayout& layout = weight.layout;
  HWY_ALIGN PanelColumn weights[kMaxTaps];
  for (auto [panel, end] = panels_of(out); panel < end; ++panel) {
    with_decoder(layout, [&, own = panel]<typename Decoder>() HWY_ATTR {
      Decoder decoder(weight);
      decoder.start(own);
      decode_into(decoder, layout.blocks(), weights);
    });
    for (int64_t tap = layout.group_size; tap < layout.columns; ++tap) {
      weights[tap] =
          weights[tap / layout.group_size * layout.padded_group() + tap % layout.group_size];
    }
    const PanelOutput output(out, panel);
    const PanelColumn bias = output.bias();
    const float* const x = windows.x + panel * kPanelRows;
    for_each_team<kMaxPositions>(
        std::ssize(windows.starts), [&]<int Positions>(int64_t first) HWY_ATTR {
          HWY_ALIGN PanelColumn results[Positions];
          add_windows<Positions>(weights, x, &windows.starts[first], windows.taps, bias, results);
          for (int i = 0; i < Positions; ++i) output.store(first + i, results[i]);
        });
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
