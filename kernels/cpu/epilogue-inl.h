// The epilogue, which turns sums into outputs.
#if defined(TORCHSMASH_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_EPILOGUE_INL_H
#undef TORCHSMASH_EPILOGUE_INL_H
#else
#define TORCHSMASH_EPILOGUE_INL_H
#endif

#include "kernels/cpu/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// `Output` as plain values, which stores cannot alias.
template <Activation::Kind Kind>
struct Finisher {
  Activation activation;
  Rows<const float> sums;
  int64_t count;
  const float* scales;
  const float* biases;
  Rows<const float> residual;
  Rows<float> y;
  bool adds_residual_last;

  /// Finishes `Vectors` vectors of each input. `load` and `store` are as for `for_each_vector`.
  template <int Vectors, typename Load, typename Store>
  HWY_INLINE void finish(int64_t first, const Load& load, const Store& store) const {
    Floats scale[Vectors];
    Floats bias[Vectors];
    HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
      scale[v] = scales == nullptr ? all(1) : load(scales + first + v * kLanes);
      bias[v] = biases == nullptr ? all(0) : load(biases + first + v * kLanes);
    }
    HWY_UNROLL(1) for (int64_t i = 0; i < count; ++i) {
      Floats x[Vectors];
      const auto add_residual = [&](int v) HWY_ATTR {
        x[v] = hn::Add(x[v], load(residual[i] + first + v * kLanes));
      };
      each<Vectors>([&](int v) HWY_ATTR {
        x[v] = hn::MulAdd(load(sums[i] + first + v * kLanes), scale[v], bias[v]);
      });
      if (residual.data != nullptr && !adds_residual_last) each<Vectors>(add_residual);
      activate<Kind>(x, activation.low, activation.high);
      if (residual.data != nullptr && adds_residual_last) each<Vectors>(add_residual);
      each<Vectors>([&](int v) HWY_ATTR { store(x[v], y[i] + first + v * kLanes); });
    }
  }

  HWY_INLINE void run(int64_t width) const {
    constexpr int kVectors = std::min(4, kPanelVectors);
    int64_t first = 0;
    for (; first + kVectors * kLanes <= width; first += kVectors * kLanes) {
      finish<kVectors>(
          first, [](const float* x) HWY_ATTR { return hn::LoadU(kF32, x); },
          [](Floats x, float* to) HWY_ATTR { hn::StoreU(x, kF32, to); });
    }
    for_each_vector(width - first,
                    [&](auto load, auto store) HWY_ATTR { finish<1>(first, load, store); });
  }
};

/// Writes the outputs for the sums of a few inputs. The sums may be in the place of the outputs.
inline HWY_NOINLINE HWY_FLATTEN void finish_sums(Rows<const float> sums, int64_t count,
                                                 const Output& out) {
  const Epilogue& epilogue = out.epilogue;
  constexpr int kKinds = static_cast<int>(Activation::Kind::kHardSigmoid) + 1;
  with_count<kKinds>(static_cast<int>(epilogue.activation.kind) + 1, [&]<int Number>() HWY_ATTR {
    Finisher<static_cast<Activation::Kind>(Number - 1)>{epilogue.activation,
                                                        sums,
                                                        count,
                                                        epilogue.scales,
                                                        out.bias,
                                                        {epilogue.residual, out.stride},
                                                        {out.y, out.stride},
                                                        epilogue.adds_residual_last}
        .run(out.rows.end - out.rows.begin);
  });
}

inline void apply_epilogue(int64_t count, const Output& out) {
  constexpr int64_t kAtOnce = 4;
  for (int64_t first = 0; first < count; first += kAtOnce) {
    const Output some = out.narrowed(out.rows, first);
    finish_sums({some.y, some.stride}, std::min(kAtOnce, count - first), some);
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
