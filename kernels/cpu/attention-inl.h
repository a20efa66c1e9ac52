// Scaled dot-product attention for many queries, in float. Both of its matmuls are the float GEMM,
// with the keys and the values as its panels.
#if defined(TORCHSMASH_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_ATTENTION_INL_H
#undef TORCHSMASH_ATTENTION_INL_H
#else
#define TORCHSMASH_ATTENTION_INL_H
#endif

#include <cmath>

#include "kernels/cpu/matmul_float-inl.h"
#include "kernels/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The keys become panels of [size][32 positions], and the values of [positions][32 of the size].
inline void pack_memory(Rows<const float> keys, Rows<const float> values,
                        const PackedMemory& memory) {
  const auto [data, length, size] = memory;
  for (int64_t first = 0; first < length; first += kPanelRows) {
    float* const panel = data + first * size;
    const int64_t count = std::min(kPanelRows, length - first);
    if (count < kPanelRows) std::fill_n(panel, kPanelRows * size, 0.0F);
    transpose(keys[first], keys.stride, count, size, panel, kPanelRows);
  }
  float* to = data + memory.key_floats();
  for (int64_t first = 0; first < size; first += kPanelRows) {
    for (int64_t t = 0; t < memory.padded_length(); ++t, to += kPanelRows) {
      HWY_UNROLL(8) for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        const int64_t left = t < length ? size - first - lane : 0;
        const Floats part = left >= kLanes ? hn::LoadU(kF32, values[t] + first + lane)
                            : left > 0     ? hn::LoadN(kF32, values[t] + first + lane, left)
                                           : all(0);
        hn::Store(part, kF32, to + lane);
      }
    }
  }
}

/// Hides the scores from `seen` to `padded`, and returns the largest. A mask is added to the scaled
/// scores, which leaves a `scale` of 1 to apply.
HWY_INLINE Floats mask_scores(float* scores, int64_t seen, int64_t padded, const float* mask,
                              float& scale) {
  if (mask != nullptr) {
    for_each_vector(seen, [&](auto load, auto store) HWY_ATTR {
      store(hn::MulAdd(load(scores), all(scale), load(mask)), scores);
    });
    scale = 1;
  }
  std::fill(scores + seen, scores + padded, -INFINITY);
  Floats peaks[kPanelVectors];
  HWY_UNROLL(8) for (Floats& peak : peaks) peak = all(std::numeric_limits<float>::lowest());
  for (int64_t t = 0; t < padded; t += kPanelRows) {
    HWY_UNROLL(8)
    for (int v = 0; v < kPanelVectors; ++v)
      peaks[v] = hn::Max(hn::LoadU(kF32, scores + t + v * kLanes), peaks[v]);
  }
  HWY_UNROLL(8) for (int v = 1; v < kPanelVectors; ++v) peaks[0] = hn::Max(peaks[0], peaks[v]);
  return hn::MaxOfLanes(kF32, peaks[0]);
}

/// Replaces the first `seen` scores by their exponentials, and the rest up to `length` by zeros.
/// Returns the factor that makes them a softmax.
HWY_INLINE float exponentiate(float* scores, int64_t seen, int64_t length, float scale,
                              const float* mask) {
  const Floats peak = mask_scores(scores, seen, round_up(length, kPanelRows), mask, scale);
  Floats totals = all(0);
  constexpr int kCount = std::min(4, kPanelVectors);
  for (int64_t t = 0; t < length; t += kCount * kLanes) {
    Floats weights[kCount];
    each<kCount>([&](int i) HWY_ATTR {
      weights[i] = hn::Sub(hn::LoadU(kF32, scores + t + i * kLanes), peak);
    });
    exponential(weights, scale);
    each<kCount>([&](int i) HWY_ATTR {
      hn::StoreU(weights[i], kF32, scores + t + i * kLanes);
      totals = hn::Add(totals, weights[i]);
    });
  }
  const float total = hn::ReduceSum(kF32, totals);
  return total == 0 ? 0 : 1 / total;
}

inline void attend_many(const Queries& queries, const PackedMemory& memory, float* scores,
                        Rows<float> y) {
  const auto [data, all_keys, size] = memory;
  const int64_t count = queries.count;
  const int64_t length = queries.keys_seen(count - 1, all_keys);
  const Rows<float> rows = {scores, memory.score_stride()};
  const auto panel_at = [](const float* floats) {
    return reinterpret_cast<const PanelColumn*>(floats);
  };
  const auto bytes_at = [](const float* floats) {
    return reinterpret_cast<const std::byte*>(floats);
  };
  for (int64_t first = 0; first < length; first += kPanelRows) {
    const float* const keys = data + first * size;
    const float* const next = keys + kPanelRows * size;
    FloatProduct product = {panel_at(keys), size, queries.x.stride, bytes_at(next),
                            bytes_at(next + kPanelRows * size)};
    product.add_all(queries.x.data, count, {0, std::min(kPanelRows, length - first)},
                    {{scores + first, rows.stride}});
  }
  float shares[kQueriesPerPass];
  for (int64_t i = 0; i < count; ++i) {
    const float* const mask = queries.mask.data == nullptr ? nullptr : queries.mask[i];
    shares[i] = exponentiate(rows[i], queries.keys_seen(i, all_keys), length, queries.scale, mask);
  }
  HWY_ALIGN PanelColumn sums[kQueriesPerPass];
  for (int64_t first = 0; first < size; first += kPanelRows) {
    const float* const values = data + memory.key_floats() + first * memory.padded_length();
    const int64_t width = std::min(kPanelRows, size - first);
    for (int64_t t = 0; t < length; t += FloatProduct::kColumns) {
      const int64_t columns = std::min(FloatProduct::kColumns, round_up(length, 2) - t);
      const float* const next = values + (t + columns) * kPanelRows;
      FloatProduct product = {panel_at(values + t * kPanelRows), columns, rows.stride,
                              bytes_at(next), bytes_at(next) + columns * sizeof(PanelColumn)};
      product.add_all(scores + t, count, {0, width}, {{sums->data(), kPanelRows}, t == 0});
    }
    for (int64_t i = 0; i < count; ++i) {
      for_each_vector(width, [&](auto load, auto store) HWY_ATTR {
        store(hn::Mul(load(sums[i].data()), all(shares[i])), y[i] + first);
      });
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
