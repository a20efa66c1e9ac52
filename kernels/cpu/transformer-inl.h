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

inline void rms_norm(std::span<const float> x, const float* weight, float epsilon, float* y) {
  const float mean = dot_product(x.data(), x.data(), std::ssize(x)) / static_cast<float>(x.size());
  const Floats scale = hn::Set(kF32, 1 / std::sqrt(mean + epsilon));
  for_each_vector(std::ssize(x), [&](auto load, auto store) HWY_ATTR {
    store(hn::Mul(hn::Mul(load(x.data()), scale), load(weight)), y);
  });
}

/// Returns the mean of `size` terms. `term(load, store)` gives a vector of them, with functions
/// like those of `for_each_vector`.
template <typename Term>
HWY_INLINE float mean_of(int64_t size, const Term& term) {
  Floats sums[2] = {all(0), all(0)};
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    each<2>([&](int v) HWY_ATTR {
      const int64_t at = i + v * kLanes;
      sums[v] =
          hn::Add(sums[v], term([=](const float* x) HWY_ATTR { return hn::LoadU(kF32, x + at); },
                                [=](Floats values, float* y)
                                    HWY_ATTR { hn::StoreU(values, kF32, y + at); }));
    });
  }
  for (; i < size; i += kLanes) {
    const int64_t count = std::min<int64_t>(size - i, kLanes);
    const Floats last =
        term([=](const float* x) HWY_ATTR { return hn::LoadN(kF32, x + i, count); },
             [=](Floats values, float* y) HWY_ATTR { hn::StoreN(values, kF32, y + i, count); });
    sums[0] = hn::Add(sums[0], hn::IfThenElseZero(hn::FirstN(kF32, count), last));
  }
  return hn::ReduceSum(kF32, hn::Add(sums[0], sums[1])) / static_cast<float>(size);
}

inline HWY_FLATTEN void layer_norm(const LayerNorm& norm, const float* x, Residual residual,
                                   float* y) {
  const float* const weight = norm.weight.data();
  const float* const bias = norm.bias;
  const int64_t size = std::ssize(norm.weight);
  const auto add = [&](auto load, auto store) HWY_ATTR {
    const Floats sum = hn::Add(load(x), load(residual.values));
    store(sum, residual.sum);
    return sum;
  };
  const Floats mean =
      all(residual.values != nullptr
              ? mean_of(size, add)
              : mean_of(size, [&](auto load, auto /*store*/) HWY_ATTR { return load(x); }));
  if (residual.values != nullptr) x = residual.sum;
  const float variance = mean_of(size, [&](auto load, auto /*store*/) HWY_ATTR {
    const Floats centered = hn::Sub(load(x), mean);
    return hn::Mul(centered, centered);
  });
  const Floats scale = all(1 / std::sqrt(variance + norm.epsilon));
  for_each_vector(size, [&](auto load, auto store) HWY_ATTR {
    const Floats normal = hn::Mul(hn::Sub(load(x), mean), scale);
    store(hn::MulAdd(normal, load(weight), bias == nullptr ? all(0) : load(bias)), y);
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

/// Returns the query's products with `count` keys, and in the other lanes that with the last.
HWY_INLINE Floats key_products(const float* query, const float* keys, int64_t count, int64_t size) {
  Floats sums[kLanes];
  HWY_UNROLL(16) for (Floats& sum : sums) sum = all(0);
  for_each_vector(size, [&](auto load, auto /*store*/) HWY_ATTR {
    const Floats part = load(query);
    HWY_UNROLL(16) for (int64_t t = 0; t < kLanes; ++t) {
      sums[t] = hn::MulAdd(part, load(keys + std::min(t, count - 1) * size), sums[t]);
    }
  });
  return lane_totals<kLanes>(sums);
}

HWY_INLINE void softmax(std::span<float> scores, float scale) {
  const int64_t length = std::ssize(scores);
  Floats peaks = all(-INFINITY);
  for (int64_t t = 0; t < length; t += kLanes)
    peaks = hn::Max(peaks, hn::LoadNOr(peaks, kF32, &scores[t], length - t));
  const Floats peak = hn::MaxOfLanes(kF32, peaks);
  Floats totals = all(0);
  for_each_vector(length, [&](auto load, auto store) HWY_ATTR {
    Floats weights[] = {hn::Sub(load(scores.data()), peak)};
    exponential(weights, scale);
    store(weights[0], scores.data());
    totals = hn::Add(totals, load(scores.data()));
  });
  const Floats share = all(1 / hn::ReduceSum(kF32, totals));
  for_each_vector(length, [&](auto load, auto store) HWY_ATTR {
    store(hn::Mul(load(scores.data()), share), scores.data());
  });
}

/// Adds `count` values, each times its weight, to `y`.
HWY_INLINE void add_values(const float* values, const float* weights, int64_t count, int64_t size,
                           float* y) {
  for_each_vector(size, [&](auto load, auto store) HWY_ATTR {
    Floats sums[] = {load(y), all(0)};
    HWY_UNROLL(16) for (int64_t t = 0; t < count; ++t) {
      sums[t % 2] = hn::MulAdd(load(values + t * size), all(weights[t]), sums[t % 2]);
    }
    store(hn::Add(sums[0], sums[1]), y);
  });
}

/// A long KV cache comes from memory, so all queries take each piece of it while it is near.
/// `floats_of(rows, count)` returns a piece's floats.
template <typename Stored, typename Read>
HWY_INLINE void attend_in_pieces(const float* queries, int64_t count, int64_t size, int64_t length,
                                 Rows<const Stored> keys, Rows<const Stored> values,
                                 const Read& floats_of, float* scores, float* y) {
  const auto for_each_piece = [&](Rows<const Stored> rows, const auto& visit) HWY_ATTR {
    int64_t t = 0;
    const int64_t piece_bytes = rows.stride * kLanes * static_cast<int64_t>(sizeof(Stored));
    const int64_t share = round_up(divide_up(piece_bytes, count), kLineBytes);
    for (; t + kLanes <= length; t += kLanes) {
      const float* const piece = floats_of(rows[t], kLanes);
      for (int64_t i = 0; i < count; ++i) {
        prefetch_stream(reinterpret_cast<const std::byte*>(rows[t]) + i * share, share);
        visit(i, t, piece, kLanes);
      }
    }
    const float* const rest = floats_of(rows[t], length - t);
    for (int64_t i = 0; t < length && i < count; ++i) visit(i, t, rest, length - t);
  };
  for_each_piece(keys, [&](int64_t i, int64_t t, const float* piece, int64_t some) HWY_ATTR {
    hn::StoreN(key_products(queries + i * size, piece, some, size), kF32, scores + i * length + t,
               some);
  });
  for (int64_t i = 0; i < count; ++i)
    softmax(std::span(scores + i * length, length), 1 / std::sqrt(static_cast<float>(size)));
  std::fill_n(y, count * size, 0.0F);
  for_each_piece(values, [&](int64_t i, int64_t t, const float* piece, int64_t some) HWY_ATTR {
    add_values(piece, scores + i * length + t, some, size, y + i * size);
  });
}

inline HWY_FLATTEN void attend(const float* queries, int64_t count, const Memory& memory,
                               float* scores, float* y) {
  attend_in_pieces<float>(
      queries, count, memory.size, memory.length, {memory.keys, memory.size},
      {memory.values, memory.size}, [](const float* rows, int64_t) { return rows; }, scores, y);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
