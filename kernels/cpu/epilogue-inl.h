// The epilogue, which turns sums into outputs.
#if defined(TORCHSMASH_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_EPILOGUE_INL_H
#undef TORCHSMASH_EPILOGUE_INL_H
#else
#define TORCHSMASH_EPILOGUE_INL_H
#endif

#include <utility>

#include "kernels/cpu/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// Rounds half to even. Values far below zero give any negative number.
HWY_INLINE Ints nearest_code(Floats x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  return hn::NearestIntInRange(kI32, x);  // Out of range, it gives the lowest integer.
#else
  return hn::NearestInt(x);
#endif
}

/// Stores `Count` vectors that hold no more than 255, rounded and raised to zero.
template <int Count>
HWY_INLINE void store_codes(const Floats (&x)[Count], uint8_t* to, int64_t width) {
  const auto code = [&](int v) HWY_ATTR { return nearest_code(x[v]); };
  if constexpr (Count == 4) {
    hn::StoreU(narrow_four(kU8, code(0), code(1), code(2), code(3)), kU8, to);
  } else if constexpr (Count == 2) {
    const hn::Half<decltype(kU8)> half;
    hn::StoreU(hn::DemoteTo(half, hn::OrderedDemote2To(kI16, code(0), code(1))), half, to);
  } else {
    const hn::Rebind<uint8_t, decltype(kF32)> quarter;
    const auto codes = hn::DemoteTo(quarter, nearest_code(x[0]));
    width == kLanes ? hn::StoreU(codes, quarter, to) : hn::StoreN(codes, quarter, to, width);
  }
}

/// Finishes `Vectors` vectors of each input's sums, from row `first` on. If `IsPartial`, there are
/// only `width` rows.
template <Activation::Kind Kind, int Vectors, bool IsPartial>
HWY_INLINE void finish_vectors(Rows<const float> sums, int64_t count, const Output& out,
                               int64_t first, int64_t width) {
  const auto load = [&](const float* x, int v) HWY_ATTR {
    return IsPartial ? hn::LoadN(kF32, x + first, width) : hn::LoadU(kF32, x + first + v * kLanes);
  };
  // These are copies, which the stores cannot alias.
  const Epilogue epilogue = out.epilogue;
  const CodeOutput codes = out.codes;
  const Rows<const float> residual = {epilogue.residual, out.stride};
  const Rows<float> y = {out.y, out.stride};
  Floats scale[Vectors];
  Floats bias[Vectors];
  Floats factor[Vectors];
  each<Vectors>([&](int v) HWY_ATTR {
    scale[v] = epilogue.scales == nullptr ? all(1) : load(epilogue.scales, v);
    bias[v] = out.bias == nullptr ? all(0) : load(out.bias, v);
    factor[v] = codes.data == nullptr ? all(0) : load(codes.factors, v);
  });
  const Floats zero_point = all(static_cast<float>(codes.zero_point));
  const Floats highest = all(static_cast<float>(codes.highest));
  auto is_nan = hn::MaskFalse(kF32);
  HWY_UNROLL(1) for (int64_t i = 0; i < count; ++i) {
    Floats x[Vectors];
    const auto add_residual = [&](int v) HWY_ATTR { x[v] = hn::Add(x[v], load(residual[i], v)); };
    each<Vectors>([&](int v) HWY_ATTR { x[v] = hn::MulAdd(load(sums[i], v), scale[v], bias[v]); });
    if (residual.data != nullptr && !epilogue.adds_residual_last) each<Vectors>(add_residual);
    activate<Kind>(x, epilogue.activation.low, epilogue.activation.high);
    if (residual.data != nullptr && epilogue.adds_residual_last) each<Vectors>(add_residual);
    if (y.data != nullptr) {
      each<Vectors>([&](int v) HWY_ATTR {
        IsPartial ? hn::StoreN(x[v], kF32, y[i] + first, width)
                  : hn::StoreU(x[v], kF32, y[i] + first + v * kLanes);
      });
    }
    if (codes.data == nullptr) continue;
    each<(Vectors + 1) / 2>([&](int v) HWY_ATTR {
      is_nan = hn::Or(is_nan, hn::IsEitherNaN(x[v], x[Vectors - 1 - v]));
    });
    each<Vectors>(
        [&](int v) HWY_ATTR { x[v] = hn::Min(hn::MulAdd(x[v], factor[v], zero_point), highest); });
    store_codes(x, codes.data + i * y.stride + first, IsPartial ? width : kLanes);
  }
  if (!hn::AllFalse(kF32, is_nan)) *codes.has_nan = true;
}

template <Activation::Kind Kind>
HWY_NOINLINE HWY_FLATTEN void finish_rows(Rows<const float> sums, int64_t count,
                                          const Output& out) {
  const int64_t width = out.rows.end - out.rows.begin;
  int64_t first = 0;
  for (; first + 4 * kLanes <= width; first += 4 * kLanes)
    finish_vectors<Kind, 4, false>(sums, count, out, first, 0);
  if (first + 2 * kLanes <= width)
    finish_vectors<Kind, 2, false>(sums, count, out, std::exchange(first, first + 2 * kLanes), 0);
  if (first + kLanes <= width)
    finish_vectors<Kind, 1, false>(sums, count, out, std::exchange(first, first + kLanes), 0);
  if (first < width) finish_vectors<Kind, 1, true>(sums, count, out, first, width - first);
}

/// Writes the outputs for the sums of a few inputs. The sums may be in the place of the outputs.
HWY_INLINE void finish_sums(Rows<const float> sums, int64_t count, const Output& out) {
  using enum Activation::Kind;
  static constexpr std::array kFinishers = {
      finish_rows<kNone>,    finish_rows<kClamp>,     finish_rows<kLeakyRelu>,
      finish_rows<kGelu>,    finish_rows<kTanhGelu>,  finish_rows<kSilu>,
      finish_rows<kSigmoid>, finish_rows<kHardSwish>, finish_rows<kHardSigmoid>};
  kFinishers[static_cast<size_t>(out.epilogue.activation.kind)](sums, count, out);
}

inline void fold_batch_norm(const BatchNorm& norm, std::span<float> scales, float* bias) {
  for_each_vector(std::ssize(scales), [&](auto load, auto store) HWY_ATTR {
    const Floats factor = hn::Div(norm.weight == nullptr ? all(1) : load(norm.weight),
                                  hn::Sqrt(hn::Add(load(norm.variance), all(norm.epsilon))));
    store(hn::Mul(load(scales.data()), factor), scales.data());
    store(hn::MulAdd(hn::Sub(load(bias), load(norm.mean)), factor,
                     norm.bias == nullptr ? all(0) : load(norm.bias)),
          bias);
  });
}

inline void apply_epilogue(Rows<const float> sums, int64_t count, const Output& out) {
  const int64_t at_once = std::max<int64_t>(4, 1024 / std::max<int64_t>(1, out.stride));
  for (int64_t first = 0; first < count; first += at_once) {
    finish_sums({sums[first], sums.stride}, std::min(at_once, count - first),
                out.narrowed(out.rows, first));
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
