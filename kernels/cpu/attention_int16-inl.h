// Attention whose two matmuls take int16, which x86 multiplies twice as fast as floats. Vectors are
// scaled by their Euclidean norms, so that by the Cauchy-Schwarz inequality no int32 sum overflows.
#if defined(TORCHSMASH_ATTENTION_INT16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_ATTENTION_INT16_INL_H
#undef TORCHSMASH_ATTENTION_INT16_INL_H
#else
#define TORCHSMASH_ATTENTION_INT16_INL_H
#endif

#include <bit>
#include <cmath>

#include "kernels/cpu/attention-inl.h"
#include "kernels/cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The softmax is taken over so many keys at a time. Each chunk scales its own largest weight to
/// 2^14, so that a long tail of small weights is not rounded away.
constexpr int64_t kKeysPerChunk = 256;
constexpr float kWeightBits = 14;
constexpr float kValueNorm = 8000;  ///< Of one column of a chunk. The weights' is at most 2^18.
constexpr float kKeyNorm = 32000;   ///< Of a key or a query.
constexpr float kLeastSquare = 1e-30F;

/// Two int16 take the place of a float, so the panels fill half of their memory, and their scales
/// follow them.
struct PairPanels {
  explicit PairPanels(const PackedMemory& memory)
      : keys(memory.data),
        key_scales(keys + memory.key_floats() / 2),
        values(keys + memory.key_floats()),
        value_scales(values + (memory.floats() - memory.key_floats()) / 2) {}

  float* keys;  ///< [positions / 32][size / 2][32 positions]
  float* key_scales;
  float* values;        ///< [size / 32][positions / 2][32 of the size]
  float* value_scales;  ///< [chunk][padded size]
};

/// Returns the least and the greatest norm of the rows. The greatest is NaN if any is.
inline HWY_FLATTEN std::pair<float, float> norm_range(Rows<const float> rows, int64_t count,
                                                      int64_t size) {
  Floats least = all(INFINITY);
  Ints greatest = hn::Zero(kI32);  // As integers, among which a NaN is the largest.
  for (int64_t first = 0; first < count; first += kLanes) {
    Floats squares[kLanes];
    HWY_UNROLL(16) for (Floats& sum : squares) sum = all(0);
    for_each_vector(size, [&](auto load, auto /*store*/) HWY_ATTR {
      HWY_UNROLL(16) for (int i = 0; i < kLanes; ++i) {
        const Floats part = load(rows[std::min(first + i, count - 1)]);
        squares[i] = hn::MulAdd(part, part, squares[i]);
      }
    });
    const Floats totals = lane_totals<kLanes>(squares);
    least = hn::Min(least, totals);
    greatest = hn::Max(greatest, hn::BitCast(kI32, hn::Abs(totals)));
  }
  return {std::sqrt(hn::ReduceMin(kF32, least)),
          std::sqrt(std::bit_cast<float>(hn::ReduceMax(kI32, greatest)))};
}

/// A large value coarsens the others in its chunk, even if it is masked, and a small one can leave
/// the result to weights that are rounded away. A logit's error is about 1e-5 of its bound.
inline bool suits_int16(const Queries& queries, Rows<const float> keys, Rows<const float> values,
                        const PackedMemory& memory) {
  constexpr int64_t kMinLength = 128;  // Shorter sums would not make up for rounding.
  if (!HWY_ARCH_X86 || std::min(queries.count, memory.length) < kMinLength) return false;
  constexpr float kMaxSpread = 16;
  constexpr float kMaxLogit = 500;
  constexpr float kMaxNorm = 1e10F;
  const auto [least, greatest] = norm_range(values, memory.length, memory.size);
  if (!(greatest <= kMaxSpread * least && greatest < kMaxNorm && least > 1 / kMaxNorm))
    return false;
  const float key = norm_range(keys, memory.length, memory.size).second + 1 / kMaxNorm;
  const float query = norm_range(queries.x, queries.count, memory.size).second + 1 / kMaxNorm;
  return queries.scale * query * key < kMaxLogit;
}

/// Rounds a key or a query to pairs of int16, and returns its scale.
HWY_INLINE float round_to_pairs(const float* x, int64_t size, float* pairs) {
  const float scale = std::sqrt(dot_product(x, x, size) + kLeastSquare) / kKeyNorm;
  const Floats factor = all(1 / scale);
  const hn::Rebind<int16_t, decltype(kF32)> shorts;
  auto* to = reinterpret_cast<int16_t*>(pairs);
  for_each_vector(size, [&](auto load, auto /*store*/) HWY_ATTR {
    const auto levels = hn::DemoteTo(shorts, nearest_code(hn::Mul(load(x), factor)));
    size >= kLanes ? hn::StoreU(levels, shorts, to) : hn::StoreN(levels, shorts, to, size);
    to += kLanes;
    size -= kLanes;
  });
  return scale;
}

/// Rounds `width` columns of a chunk's values, and returns their scales.
HWY_INLINE Floats round_values(Rows<const float> values, int64_t count, int64_t width,
                               float* pairs) {
  const auto load = [&](int64_t t) HWY_ATTR {
    if (t >= count || width <= 0) return all(0);
    return width >= kLanes ? hn::LoadU(kF32, values[t]) : hn::LoadN(kF32, values[t], width);
  };
  Floats squares[] = {all(kLeastSquare), all(0)};
  for (int64_t t = 0; t < count; t += 2)
    each<2>([&](int i) HWY_ATTR { squares[i] = hn::MulAdd(load(t + i), load(t + i), squares[i]); });
  const Floats norms = hn::Sqrt(hn::Add(squares[0], squares[1]));
  const Floats factors = hn::Div(all(kValueNorm), norms);
  for (int64_t t = 0; t < count; t += 2, pairs += kPanelRows) {
    const Ints even = nearest_code(hn::Mul(load(t), factors));
    const Ints odd = nearest_code(hn::Mul(load(t + 1), factors));
    const Ints both = hn::OrAnd(hn::ShiftLeft<16>(odd), even, hn::Set(kI32, 0xFFFF));
    hn::Store(hn::BitCast(kF32, both), kF32, pairs);
  }
  return hn::Div(norms, all(kValueNorm));
}

inline void pack_memory_int16(Rows<const float> keys, Rows<const float> values,
                              const PackedMemory& memory) {
  const PairPanels panels(memory);
  const int64_t length = memory.length;
  const int64_t pairs = memory.size / 2;
  const Rows<float> rounded = {panels.values, pairs};  // Scratch, until the values are written.
  for (int64_t first = 0; first < length; first += kPanelRows) {
    for (int64_t i = 0; i < kPanelRows; ++i) {
      panels.key_scales[first + i] =
          round_to_pairs(keys[std::min(first + i, length - 1)], memory.size, rounded[i]);
    }
    transpose(rounded.data, pairs, kPanelRows, pairs, panels.keys + first * pairs, kPanelRows);
  }
  float* scales = panels.value_scales;
  for (int64_t first = 0; first < length; first += kKeysPerChunk) {
    for (int64_t column = 0; column < memory.padded_size(); column += kLanes, scales += kLanes) {
      const int64_t lane = column % kPanelRows;
      float* const to =
          panels.values + ((column - lane) * memory.padded_length() + first * kPanelRows) / 2;
      hn::Store(
          round_values({values[first] + column, values.stride},
                       std::min(kKeysPerChunk, length - first), memory.size - column, to + lane),
          kF32, scales);
    }
  }
}

/// Multiplies the inputs by two vectors of a panel, and calls `finish(input, lane, sums)`.
template <int Inputs, typename Finish>
HWY_INLINE void multiply_pairs(Rows<const float> x, const float* panel, int64_t pairs,
                               const Finish& finish) {
  Ints sums[Inputs][2];
  each<Inputs>([&](int i) HWY_ATTR { sums[i][0] = sums[i][1] = hn::Zero(kI32); });
  HWY_UNROLL(2) for (int64_t pair = 0; pair < pairs; ++pair, panel += kPanelRows) {
    const Shorts cells[] = {hn::BitCast(kI16, hn::Load(kF32, panel)),
                            hn::BitCast(kI16, hn::Load(kF32, panel + kLanes))};
    each<Inputs>([&](int i) HWY_ATTR {
      const Shorts input =
          hn::BitCast(kI16, broadcast_quad(reinterpret_cast<const int8_t*>(x[i] + pair)));
      each<2>([&](int v) HWY_ATTR {
        sums[i][v] = hn::Add(sums[i][v], hn::WidenMulPairwiseAdd(kI32, input, cells[v]));
        pin(sums[i][v]);
        fence(sums[i][v]);
      });
    });
  }
  each<Inputs>([&](int i) HWY_ATTR {
    each<2>([&](int v) HWY_ATTR { finish(i, v * kLanes, hn::ConvertTo(kF32, sums[i][v])); });
  });
}

/// One query's online softmax.
class RunningSoftmax {
 public:
  /// Replaces a chunk's first `seen` scores by int16 weights, and the rest by zeros.
  HWY_NOINLINE HWY_FLATTEN void weigh(float* scores, int64_t seen, int64_t padded, float scale,
                                      const float* mask) {
    constexpr int kCount = std::min(4, kPanelVectors);
    const Floats peak = mask_scores(scores, seen, padded, mask, scale);
    const Floats rate = all(scale * std::numbers::log2e_v<float>);
    Floats totals = all(0);
    for (int64_t t = 0; t < padded; t += kCount * kLanes) {
      Floats weights[kCount];
      each<kCount>([&](int i) HWY_ATTR {
        const Floats gap = hn::Sub(hn::Load(kF32, scores + t + i * kLanes), peak);
        weights[i] = clamp(hn::MulAdd(gap, rate, all(kWeightBits)), all(-20), all(kWeightBits));
      });
      power_of_two(weights);
      each<kCount / 2>([&](int i) HWY_ATTR {
        const Floats low = weights[2 * i];
        const Floats high = weights[2 * i + 1];
        const Shorts levels = hn::OrderedDemote2To(kI16, nearest_code(low), nearest_code(high));
        hn::Store(hn::BitCast(kF32, levels), kF32, scores + t / 2 + i * kLanes);
        totals = hn::Add(totals, hn::Add(low, high));
      });
    }
    merge(std::max(kLowest, hn::GetLane(peak) * scale), hn::ReduceSum(kF32, totals));
  }

  /// Returns the sums of values so far, given those of the earlier chunks and of the latest.
  HWY_INLINE Floats merged(Floats earlier, Floats latest) const {
    return hn::MulAdd(earlier, all(earlier_share_), hn::Mul(latest, all(latest_share_)));
  }

  float total() const { return total_; }

 private:
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  void merge(float peak, float total) {
    constexpr float kWidestGap = 50;  // Beyond it, products could be denormal.
    const float gap = std::abs(peak - peak_);
    const float lesser = gap > kWidestGap ? 0 : std::exp(-gap);
    earlier_share_ = peak > peak_ ? lesser : 1;
    latest_share_ = peak > peak_ ? 1 : lesser;
    total_ = total_ * earlier_share_ + total * latest_share_;
    peak_ = std::max(peak, peak_);
  }

  float peak_ = kLowest;
  float total_ = 0;
  float earlier_share_ = 0;
  float latest_share_ = 0;
};

/// The work of `attend_many_int16`, which takes all queries through one chunk after the other.
class PairAttention {
 public:
  PairAttention(const Queries& queries, const PackedMemory& memory, float* scratch)
      : queries_(queries),
        memory_(memory),
        panels_(memory),
        sums_{scratch, memory.padded_size()},
        rounded_{sums_[queries.count], memory.size / 2} {
    std::fill(sums_.data, rounded_.data, 0.0F);
    for (int64_t i = 0; i < queries.count; ++i)
      scales_[i] = queries.scale * round_to_pairs(queries.x[i], memory.size, rounded_[i]);
  }

  int64_t seen_by(int64_t query) const { return queries_.keys_seen(query, memory_.length); }

  template <int Inputs>
  HWY_NOINLINE HWY_FLATTEN void add_chunk(int64_t query, int64_t first) {
    const int64_t count = std::min(kKeysPerChunk, seen_by(query + Inputs - 1) - first);
    if (count <= 0) return;
    HWY_ALIGN float scores[Inputs][kKeysPerChunk];
    const int64_t pairs = memory_.size / 2;
    for (int64_t t = 0; t < count; t += 2 * kLanes) {
      const int64_t lane = t % kPanelRows;
      const float* const scales = panels_.key_scales + first + t;
      multiply_pairs<Inputs>(
          {rounded_[query], pairs}, panels_.keys + (first + t - lane) * pairs + lane, pairs,
          [&](int i, int at, Floats sums) HWY_ATTR {
            hn::Store(hn::Mul(sums, hn::LoadU(kF32, scales + at)), kF32, &scores[i][t + at]);
          });
    }
    for (int64_t i = query; i < query + Inputs; ++i) {
      softmaxes_[i].weigh(scores[i - query], std::clamp<int64_t>(seen_by(i) - first, 0, count),
                          round_up(count, kPanelRows), scales_[i],
                          queries_.mask.data == nullptr ? nullptr : queries_.mask[i] + first);
    }
    const float* const scales = panels_.value_scales + first / kKeysPerChunk * sums_.stride;
    for (int64_t column = 0; column < memory_.size; column += 2 * kLanes) {
      const int64_t lane = column % kPanelRows;
      const float* const values =
          panels_.values + ((column - lane) * memory_.padded_length() + first * kPanelRows) / 2;
      multiply_pairs<Inputs>(
          {scores[0], kKeysPerChunk}, values + lane, divide_up(count, 2),
          [&](int i, int at, Floats sums) HWY_ATTR {
            float* const to = sums_[query + i] + column + at;
            const Floats latest = hn::Mul(sums, hn::Load(kF32, scales + column + at));
            hn::StoreU(softmaxes_[query + i].merged(hn::LoadU(kF32, to), latest), kF32, to);
          });
    }
  }

  void finish(Rows<float> y) const {
    for (int64_t i = 0; i < queries_.count; ++i) {
      const Floats share = all(1 / softmaxes_[i].total());
      for_each_vector(memory_.size, [&](auto load, auto store)
                                        HWY_ATTR { store(hn::Mul(load(sums_[i]), share), y[i]); });
    }
  }

 private:
  const Queries& queries_;
  const PackedMemory& memory_;
  PairPanels panels_;
  Rows<float> sums_;
  Rows<float> rounded_;
  float scales_[kQueriesPerPass];
  RunningSoftmax softmaxes_[kQueriesPerPass];
};

inline void attend_many_int16(const Queries& queries, const PackedMemory& memory, float* scratch,
                              Rows<float> y) {
  PairAttention attention(queries, memory, scratch);
  for (int64_t first = 0; first < attention.seen_by(queries.count - 1); first += kKeysPerChunk) {
    for_each_team<kTeam>(queries.count, [&]<int Inputs>(int64_t query) HWY_ATTR {
      attention.add_chunk<Inputs>(query, first);
    });
  }
  attention.finish(y);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
