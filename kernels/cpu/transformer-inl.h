// The steps between a language model's products. For one token, a chain of LibTorch's ops spends
// far more on its calls than on arithmetic.
#if defined(TORCHSMASH_TRANSFORMER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_TRANSFORMER_INL_H
#undef TORCHSMASH_TRANSFORMER_INL_H
#else
#define TORCHSMASH_TRANSFORMER_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// Calls `visit(load, store)` for each vector of `size` floats. Both take the start of an array,
/// and keep within its end; `load` gives zeros beyond it.
template <typename Visit>
HWY_INLINE void for_each_vector(int64_t size, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    visit([i](const float* x) HWY_ATTR { return hn::LoadU(kF32, x + i); },
          [i](Floats values, float* y) HWY_ATTR { hn::StoreU(values, kF32, y + i); });
  }
  if (i == size) return;
  visit([=](const float* x) HWY_ATTR { return hn::LoadN(kF32, x + i, size - i); },
        [=](Floats values, float* y) HWY_ATTR { hn::StoreN(values, kF32, y + i, size - i); });
}

HWY_INLINE float dot_product(const float* a, const float* b, int64_t size) {
  Floats sums = hn::Zero(kF32);
  for_each_vector(
      size, [&](auto load, auto /*store*/) HWY_ATTR { sums = hn::MulAdd(load(a), load(b), sums); });
  return hn::ReduceSum(kF32, sums);
}

/// Of values that are not positive. Highway's own loses a NaN.
HWY_INLINE Floats exponential(Floats x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kF32, x));
}

inline void rms_norm(std::span<const float> x, const float* weight, float epsilon, float* y) {
  const float mean = dot_product(x.data(), x.data(), std::ssize(x)) / static_cast<float>(x.size());
  const Floats scale = hn::Set(kF32, 1 / std::sqrt(mean + epsilon));
  for_each_vector(std::ssize(x), [&](auto load, auto store) HWY_ATTR {
    store(hn::Mul(hn::Mul(load(x.data()), scale), load(weight)), y);
  });
}

inline void rotate_pairs(std::span<float> x, const float* cosines, const float* sines) {
  float* const low = x.data();
  float* const high = low + x.size() / 2;
  for_each_vector(high - low, [&](auto load, auto store) HWY_ATTR {
    const Floats a = load(low);
    const Floats b = load(high);
    store(hn::NegMulAdd(b, load(sines), hn::Mul(a, load(cosines))), low);
    store(hn::MulAdd(a, load(sines), hn::Mul(b, load(cosines))), high);
  });
}

inline void silu_product(std::span<float> x, const float* other) {
  const Floats one = hn::Set(kF32, 1);
  for_each_vector(std::ssize(x), [&](auto load, auto store) HWY_ATTR {
    const Floats values = load(x.data());
    const Floats small = exponential(hn::Neg(hn::Abs(values)));
    const Floats sigmoid = hn::Div(hn::IfNegativeThenElse(values, small, one), hn::Add(one, small));
    store(hn::Mul(hn::Mul(values, sigmoid), load(other)), x.data());
  });
}

inline void attend(const float* query, const Memory& memory, float* scores, float* y) {
  const auto [keys, values, length, size] = memory;
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  float best = -INFINITY;
  for (int64_t t = 0; t < length; ++t) {
    scores[t] = scale * dot_product(query, keys + t * size, size);
    best = std::max(best, scores[t]);
  }
  for_each_vector(length, [&](auto load, auto store) HWY_ATTR {
    store(exponential(hn::Sub(load(scores), hn::Set(kF32, best))), scores);
  });
  Floats total = hn::Zero(kF32);
  for_each_vector(
      length, [&](auto load, auto /*store*/) HWY_ATTR { total = hn::Add(total, load(scores)); });
  const Floats share = hn::Set(kF32, 1 / hn::ReduceSum(kF32, total));
  for_each_vector(size, [&](auto load, auto store) HWY_ATTR {
    const auto add = [&](int64_t t, Floats sum) HWY_ATTR {
      return hn::MulAdd(load(values + t * size), hn::Set(kF32, scores[t]), sum);
    };
    Floats even = hn::Zero(kF32);
    Floats odd = hn::Zero(kF32);
    for (int64_t t = 0; t + 1 < length; t += 2) {
      even = add(t, even);
      odd = add(t + 1, odd);
    }
    store(hn::Mul(hn::Add(length % 2 == 1 ? add(length - 1, even) : even, odd), share), y);
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
