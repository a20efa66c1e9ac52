// The steps between a language model's products. For one token, a chain of LibTorch's ops spends
// far more on its calls than on arithmetic.
#if defined(TORCHSMASH_TRANSFORMER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_TRANSFORMER_INL_H
#undef TORCHSMASH_TRANSFORMER_INL_H
#else
#define TORCHSMASH_TRANSFORMER_INL_H
#endif

#include <cmath>

#include "kernels/cpu/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

HWY_INLINE float dot_product(const float* a, const float* b, int64_t size) {
  Floats sums = hn::Zero(kF32);
  for_each_vector(
      size, [&](auto load, auto /*store*/) HWY_ATTR { sums = hn::MulAdd(load(a), load(b), sums); });
  return hn::ReduceSum(kF32, sums);
}

inline void rms_norm(std::span<const float> x, const float* weight, float epsilon, float* y) {
  const float mean = dot_product(x.data(), x.data(), std::ssize(x)) / static_cast<float>(x.size());
  const Floats scale = hn::Set(kF32, 1 / std::sqrt(mean + epsilon));
  for_each_vector(std::ssize(x), [&](auto load, auto store) HWY_ATTR {
    store(hn::Mul(hn::Mul(load(x.data()), scale), load(weight)), y);
  });
}

inline void layer_norm(std::span<const float> x, const float* weight, const float* bias,
                       float epsilon, float* y) {
  const int64_t size = std::ssize(x);
  const auto mean_of = [&](const auto& term) HWY_ATTR {
    Floats sums[2] = {hn::Zero(kF32), hn::Zero(kF32)};
    int64_t i = 0;
    for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
      sums[0] = hn::Add(sums[0], term(hn::LoadU(kF32, &x[i])));
      sums[1] = hn::Add(sums[1], term(hn::LoadU(kF32, &x[i + kLanes])));
    }
    for (; i < size; i += kLanes) {
      const Floats last = term(hn::LoadN(kF32, &x[i], size - i));
      sums[0] = hn::Add(
          sums[0], hn::IfThenElseZero(hn::FirstN(kF32, std::min<int64_t>(size - i, kLanes)), last));
    }
    return hn::ReduceSum(kF32, hn::Add(sums[0], sums[1])) / static_cast<float>(size);
  };
  const Floats mean = hn::Set(kF32, mean_of([](Floats values) HWY_ATTR { return values; }));
  const float variance = mean_of([&](Floats values) HWY_ATTR {
    return hn::Mul(hn::Sub(values, mean), hn::Sub(values, mean));
  });
  const Floats scale = hn::Set(kF32, 1 / std::sqrt(variance + epsilon));
  for_each_vector(size, [&](auto load, auto store) HWY_ATTR {
    const Floats normal = hn::Mul(hn::Sub(load(x.data()), mean), scale);
    store(hn::MulAdd(normal, load(weight), bias == nullptr ? hn::Zero(kF32) : load(bias)), y);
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
  for_each_vector(std::ssize(x), [&](auto load, auto store) HWY_ATTR {
    Floats values[] = {load(x.data())};
    activate<Activation::Kind::kSilu>(values, 0, 0);
    store(hn::Mul(values[0], load(other)), x.data());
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
    Floats weights[] = {hn::Sub(load(scores), all(best))};
    exponential(weights);
    store(weights[0], scores);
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
