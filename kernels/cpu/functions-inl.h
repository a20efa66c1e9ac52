// Exponentials and activation functions. All of them keep a NaN.
//
// Each is a long chain of dependent instructions. So it changes several vectors in place, a step at
// a time, which lets the CPU overlap their chains.
#if defined(TORCHSMASH_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_FUNCTIONS_INL_H
#undef TORCHSMASH_FUNCTIONS_INL_H
#else
#define TORCHSMASH_FUNCTIONS_INL_H
#endif

#include <cmath>
#include <numbers>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

HWY_INLINE Floats all(float value) { return hn::Set(kF32, value); }

template <int Count, typename Step>
HWY_INLINE void each(const Step& step) {
  HWY_UNROLL(8) for (int i = 0; i < Count; ++i) step(i);
}

/// Evaluates the polynomial whose coefficients are given from the highest power down.
template <int Count, typename... Rest>
HWY_INLINE void polynomial(const Floats (&x)[Count], Floats (&y)[Count], float first,
                           Rest... rest) {
  each<Count>([&](int i) HWY_ATTR { y[i] = all(first); });
  const auto step = [&](float next) HWY_ATTR {
    each<Count>([&](int i) HWY_ATTR { y[i] = hn::MulAdd(y[i], x[i], all(next)); });
  };
  (step(rest), ...);
}

/// Adding this rounds to an integer, and leaves that, with the exponent's bias, in the low bits.
constexpr float kExponentRounder = 0x1.8p23F + 127;

/// Returns 2^n for the sum of an integer n and `kExponentRounder`.
HWY_INLINE Floats whole_power(Floats biased) {
  return hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kI32, biased)));
}

/// Computes 2^x for x from -127 to 128, with a relative error below 2e-7.
template <int Count>
HWY_INLINE void power_of_two(Floats (&x)[Count]) {
  const Floats rounder = all(kExponentRounder);
  Floats biased[Count];
  Floats series[Count];
  each<Count>([&](int i) HWY_ATTR { biased[i] = hn::Add(x[i], rounder); });
  each<Count>([&](int i) HWY_ATTR { x[i] = hn::Sub(x[i], hn::Sub(biased[i], rounder)); });
  polynomial(x, series, 0.0013264739F, 0.009671517F, 0.055507336F, 0.24022242F, 0.693147F, 1.0F);
  each<Count>([&](int i) HWY_ATTR { x[i] = hn::Mul(series[i], whole_power(biased[i])); });
}

HWY_INLINE Floats clamp(Floats x, Floats low, Floats high) {
#if HWY_ARCH_X86  // Its minimum and maximum give their second operand if that is NaN.
  return hn::Min(high, hn::Max(low, x));
#else
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Min(high, hn::Max(low, x)));
#endif
}

/// Computes e^(factor * x), where that is at most 1. Results below 1e-26 become zero, so that no
/// later product is denormal.
template <int Count>
HWY_INLINE void exponential(Floats (&x)[Count], float factor = 1) {
  const Floats rate = all(factor * std::numbers::log2e_v<float>);
  each<Count>([&](int i) HWY_ATTR {
    x[i] = hn::Mul(x[i], rate);
    x[i] = hn::IfThenElse(hn::Lt(x[i], all(-86)), all(-127), x[i]);
  });
  power_of_two(x);
}

/// Divides `x` by 1 + e^-gate, where e^-gate is 2^(n + f). The quotient p(f) / p(-f) of a quadratic
/// gives 2^f with a relative error below 5e-7, and shares the division that is needed anyway.
template <int Count>
HWY_INLINE void apply_sigmoid(const Floats (&gate)[Count], Floats (&x)[Count]) {
  constexpr float kRate = -std::numbers::log2e_v<float>;
  const Floats linear = all(8.677839F);
  const Floats constant = all(25.039106F);
  Floats f[Count];
  Floats biased[Count];
  each<Count>([&](int i) HWY_ATTR { f[i] = clamp(gate[i], all(128 / kRate), all(-100 / kRate)); });
  each<Count>([&](int i)
                  HWY_ATTR { biased[i] = hn::MulAdd(f[i], all(kRate), all(kExponentRounder)); });
  each<Count>([&](int i) HWY_ATTR {
    f[i] = hn::MulSub(f[i], all(kRate), hn::Sub(biased[i], all(kExponentRounder)));
  });
  each<Count>([&](int i) HWY_ATTR {
    const Floats above = hn::MulAdd(hn::Add(f[i], linear), f[i], constant);
    const Floats below = hn::MulAdd(hn::Sub(f[i], linear), f[i], constant);
    x[i] = hn::Mul(x[i], hn::Div(below, hn::MulAdd(whole_power(biased[i]), above, below)));
  });
}

/// The polynomial fits the binary logarithm of the normal distribution's tail. The absolute error
/// is below 3e-7, beside that of rounding the result.
template <int Count>
HWY_INLINE void gelu(Floats (&x)[Count]) {
  Floats sizes[Count];
  Floats tails[Count];
  each<Count>([&](int i) HWY_ATTR { sizes[i] = hn::Min(hn::Abs(x[i]), all(6)); });
  polynomial(sizes, tails, 2.6573465e-05F, -0.0007110126F, 0.007885676F, -0.053105216F,
             -0.45900184F, -1.1511277F, -1.0F);
  power_of_two(tails);
  each<Count>([&](int i) HWY_ATTR {
    x[i] = hn::NegMulAdd(sizes[i], tails[i], clamp(x[i], all(0), all(INFINITY)));
  });
}

HWY_INLINE Floats hard_sigmoid(Floats x) {
  return clamp(hn::MulAdd(x, all(1.0F / 6), all(0.5F)), all(0), all(1));
}

template <Activation::Kind Kind, int Count>
HWY_INLINE void activate(Floats (&x)[Count], float low, float high) {
  using enum Activation::Kind;
  if constexpr (Kind == kGelu) {
    gelu(x);
  } else if constexpr (Kind == kSilu || Kind == kSigmoid || Kind == kTanhGelu) {
    constexpr float kSlope = std::numbers::inv_sqrtpi_v<float> * 2 * std::numbers::sqrt2_v<float>;
    Floats gates[Count];
    each<Count>([&](int i) HWY_ATTR {
      gates[i] =
          Kind == kTanhGelu
              ? hn::Mul(x[i], hn::MulAdd(hn::Mul(x[i], x[i]), all(0.044715F * kSlope), all(kSlope)))
              : x[i];
      if (Kind == kSigmoid) x[i] = all(1);
    });
    apply_sigmoid(gates, x);
  } else {
    each<Count>([&](int i) HWY_ATTR {
      if (Kind == kClamp) x[i] = clamp(x[i], all(low), all(high));
      if (Kind == kLeakyRelu) x[i] = hn::IfNegativeThenElse(x[i], hn::Mul(x[i], all(low)), x[i]);
      if (Kind == kHardSwish) x[i] = hn::Mul(x[i], hard_sigmoid(x[i]));
      if (Kind == kHardSigmoid) x[i] = hard_sigmoid(x[i]);
    });
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
