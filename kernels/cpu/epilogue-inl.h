// The epilogue, which turns sums into outputs.
#if defined(TORCHSMASH_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_EPILOGUE_INL_H
#undef TORCHSMASH_EPILOGUE_INL_H
#else
#define TORCHSMASH_EPILOGUE_INL_H
#endif

#include <cmath>
#include <limits>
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

/// The same for codes of two bytes.
template <int Count>
HWY_INLINE void store_wide_codes(const Floats (&x)[Count], uint16_t* to, int64_t width) {
  const hn::Repartition<uint16_t, decltype(kF32)> whole;
  each<Count / 2>([&](int pair) HWY_ATTR {
    hn::StoreU(
        hn::OrderedDemote2To(whole, nearest_code(x[2 * pair]), nearest_code(x[2 * pair + 1])),
        whole, to + 2 * kLanes * pair);
  });
  if constexpr (Count % 2 != 0) {
    const hn::Half<decltype(whole)> half;
    const auto codes = hn::DemoteTo(half, nearest_code(x[Count - 1]));
    to += (Count - 1) * kLanes;
    width == kLanes ? hn::StoreU(codes, half, to) : hn::StoreN(codes, half, to, width);
  }
}

/// Returns `width` codes less their zero point.
HWY_INLINE Floats load_levels(const uint8_t* codes, int64_t width, Ints zero_point) {
  const hn::Rebind<uint8_t, decltype(kF32)> quarter;
  const auto bytes = width == kLanes ? hn::LoadU(quarter, codes) : hn::LoadN(quarter, codes, width);
  return hn::ConvertTo(kF32, hn::Sub(hn::PromoteTo(kI32, bytes), zero_point));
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
  const CodeResidual skip = epilogue.code_residual;
  const Rows<float> y = {out.y, out.stride};
  const int64_t lanes = IsPartial ? width : kLanes;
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
  const Ints skip_zero = hn::Set(kI32, skip.zero_point);
  auto is_nan = hn::MaskFalse(kF32);
  HWY_UNROLL(1) for (int64_t i = 0; i < count; ++i) {
    Floats x[Vectors];
    const int64_t place = i * y.stride + first;
    const auto add_residual = [&]() HWY_ATTR {
      if (residual.data != nullptr) {
        each<Vectors>([&](int v) HWY_ATTR { x[v] = hn::Add(x[v], load(residual[i], v)); });
      } else if (skip.data != nullptr) {
        each<Vectors>([&](int v) HWY_ATTR {
          const Floats levels = load_levels(skip.data + place + v * kLanes, lanes, skip_zero);
          x[v] = hn::MulAdd(levels, load(skip.steps, v), x[v]);
        });
      }
    };
    each<Vectors>([&](int v) HWY_ATTR { x[v] = hn::MulAdd(load(sums[i], v), scale[v], bias[v]); });
    if (!epilogue.adds_residual_last) add_residual();
    activate<Kind>(x, epilogue.activation.low, epilogue.activation.high);
    if (epilogue.adds_residual_last) add_residual();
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
    codes.are_wide() ? store_wide_codes(x, reinterpret_cast<uint16_t*>(codes.data) + place, lanes)
                     : store_codes(x, codes.data + place, lanes);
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

/// The epilogue of one vector of rows, for kernels that finish their sums in registers. That pays
/// where the sums are short. A result is `clamp(sum * scale + bias, low, high)`.
struct ClampedAffine {
  /// Whether the epilogue has this form, and gives either floats or codes.
  static bool suits(const Output& out) {
    return out.epilogue.is_clamped_affine() && (out.y == nullptr || out.codes.data == nullptr);
  }

  /// `row` counts from the first one of `out`.
  HWY_INLINE static ClampedAffine of(const Output& out, int64_t row) {
    const Activation& activation = out.epilogue.activation;
    const bool clamps = activation.kind == Activation::Kind::kClamp;
    return {out.epilogue.scales == nullptr ? all(1) : hn::LoadU(kF32, out.epilogue.scales + row),
            out.bias == nullptr ? all(0) : hn::LoadU(kF32, out.bias + row),
            all(clamps ? activation.low : -INFINITY), all(clamps ? activation.high : INFINITY)};
  }

  /// Returns the form whose results are what `store_codes` takes.
  HWY_INLINE ClampedAffine for_codes(const CodeOutput& codes, int64_t row) const {
    const Floats factor = hn::LoadU(kF32, codes.factors + row);
    const Floats zero_point = all(static_cast<float>(codes.zero_point));
    const auto code = [&](Floats x) HWY_ATTR { return hn::MulAdd(x, factor, zero_point); };
    return {hn::Mul(scale, factor), code(bias), hn::Min(code(low), code(high)),
            hn::Min(hn::Max(code(low), code(high)), all(static_cast<float>(codes.highest)))};
  }

  HWY_INLINE Floats operator()(Floats sum) const {
    return clamp(hn::MulAdd(sum, scale, bias), low, high);
  }

  Floats scale;
  Floats bias;
  Floats low;
  Floats high;
};

/// Makes denormals zero. Weight decay leaves them in dead channels, where they would slow down each
/// output on some CPUs.
HWY_INLINE Floats flushed(Floats x) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(x), all(std::numeric_limits<float>::min())), x);
}

inline void fold_batch_norm(const BatchNorm& norm, std::span<float> scales, float* bias) {
  for_each_vector(std::ssize(scales), [&](auto load, auto store) HWY_ATTR {
    const Floats factor = hn::Div(norm.weight == nullptr ? all(1) : load(norm.weight),
                                  hn::Sqrt(hn::Add(load(norm.variance), all(norm.epsilon))));
    store(flushed(hn::Mul(load(scales.data()), factor)), scales.data());
    store(flushed(hn::MulAdd(hn::Sub(load(bias), load(norm.mean)), factor,
                             norm.bias == nullptr ? all(0) : load(norm.bias))),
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
