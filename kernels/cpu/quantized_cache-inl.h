// Attention of one token over the rows that cache_rows.h describes.
#if defined(TORCHSMASH_QUANTIZED_CACHE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_QUANTIZED_CACHE_INL_H
#undef TORCHSMASH_QUANTIZED_CACHE_INL_H
#else
#define TORCHSMASH_QUANTIZED_CACHE_INL_H
#endif

#include <numeric>

#include "kernels/cpu/transformer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

inline void decode_cache_rows(CacheRow row, const uint8_t* rows, int64_t count, float* y) {
  constexpr hn::Rebind<uint8_t, decltype(kF32)> kCodes;
  const int64_t bytes = row.code_bytes();
  const Floats center = all(row.center());
  for (; count > 0; --count, rows += row.bytes(), y += row.size) {
    const Floats scale = all(CacheRow::scale_of(rows));
    const Floats shift = hn::Mul(scale, center);
    const auto value_of = [&](Ints codes) HWY_ATTR {
      return hn::MulSub(hn::ConvertTo(kF32, codes), scale, shift);
    };
    const auto put = [&](auto packed, const auto& store) HWY_ATTR {
      const Ints codes = hn::PromoteTo(kI32, packed);
      if (row.bits == 8) return store(value_of(codes), y);
      store(value_of(hn::And(codes, hn::Set(kI32, 15))), y);
      store(value_of(hn::ShiftRight<4>(codes)), y + bytes);
    };
    int64_t i = 0;
    for (; i + kLanes <= bytes; i += kLanes)
      put(hn::LoadU(kCodes, CacheRow::codes_of(rows) + i),
          [i](Floats x, float* to) HWY_ATTR { hn::StoreU(x, kF32, to + i); });
    if (i == bytes) continue;
    put(hn::LoadN(kCodes, CacheRow::codes_of(rows) + i, bytes - i),
        [=](Floats x, float* to) HWY_ATTR { hn::StoreN(x, kF32, to + i, bytes - i); });
  }
}

/// Multiplies by codes straight from the registers, for `Count` queries at once. The scales and the
/// center are applied to the sums. A row must be whole chunks.
template <int Bits, int Count>
class CodeAttention {
 public:
  static constexpr int kChunkVectors = 4;

  static HWY_NOINLINE void attend(const float* queries, const QuantizedMemory& memory,
                                  float* scores, float* y) {
    const int64_t length = memory.length;
    const int64_t size = memory.row.size;
    score(queries, memory, scores);
    for (int i = 0; i < Count; ++i)
      softmax(std::span(scores + i * length, length), 1 / std::sqrt(static_cast<float>(size)));
    std::fill_n(y, Count * size, 0.0F);
    constexpr int64_t kRowsInCache = 64;
    for (int64_t t = 0; t < length; t += kRowsInCache) {
      for (int64_t chunk = 0; chunk < size; chunk += kChunkVectors * kLanes)
        add_values(memory, scores, {t, std::min(length, t + kRowsInCache)}, chunk, y);
    }
  }

 private:
  static HWY_INLINE int64_t byte_of(int64_t chunk, int vector) {
    return chunk * Bits / 8 + vector * Bits / 8 * kLanes;
  }

  static HWY_INLINE int64_t column_of(int64_t chunk, int vector, int64_t size) {
    return byte_of(chunk, vector) + (Bits == 4 && vector % 2 == 1 ? size / 2 : 0);
  }

  static HWY_INLINE Floats codes_of(const uint8_t* row, int64_t chunk, int vector) {
    constexpr hn::Rebind<uint8_t, decltype(kF32)> kCodes;
    const Ints bytes =
        hn::PromoteTo(kI32, hn::LoadU(kCodes, CacheRow::codes_of(row) + byte_of(chunk, vector)));
    if constexpr (Bits == 8) return hn::ConvertTo(kF32, bytes);
    return hn::ConvertTo(
        kF32, vector % 2 == 0 ? hn::And(bytes, hn::Set(kI32, 15)) : hn::ShiftRight<4>(bytes));
  }

  static HWY_INLINE void score(const float* queries, const QuantizedMemory& memory, float* scores) {
    const auto [keys, values, length, row] = memory;
    float shifts[Count];
    for (int i = 0; i < Count; ++i)
      shifts[i] = row.center() * std::reduce(queries + i * row.size, queries + (i + 1) * row.size);
    for (int64_t first = 0; first < length; first += kLanes) {
      Floats products[Count][kLanes];
      float scales[kLanes];
      for (int t = 0; t < kLanes; ++t) {
        const uint8_t* const key = keys + std::min(first + t, length - 1) * row.bytes();
        prefetch_stream(reinterpret_cast<const std::byte*>(key), 2 * kLineBytes);
        scales[t] = CacheRow::scale_of(key);
        Floats sums[Count];
        HWY_UNROLL(4) for (Floats& sum : sums) sum = all(0);
        for (int64_t chunk = 0; chunk < row.size; chunk += kChunkVectors * kLanes) {
          HWY_UNROLL(4) for (int v = 0; v < kChunkVectors; ++v) {
            const Floats codes = codes_of(key, chunk, v);
            const float* const part = queries + column_of(chunk, v, row.size);
            HWY_UNROLL(4)
            for (int i = 0; i < Count; ++i)
              sums[i] = hn::MulAdd(codes, hn::LoadU(kF32, part + i * row.size), sums[i]);
          }
        }
        HWY_UNROLL(4) for (int i = 0; i < Count; ++i) products[i][t] = sums[i];
      }
      for (int i = 0; i < Count; ++i) {
        const Floats centered = hn::Sub(lane_totals<kLanes>(products[i]), all(shifts[i]));
        hn::StoreN(hn::Mul(centered, hn::LoadU(kF32, scales)), kF32, scores + i * length + first,
                   length - first);
      }
    }
  }

  /// The first chunk multiplies the weights by their values' scales.
  static HWY_INLINE void add_values(const QuantizedMemory& memory, float* weights, Range tokens,
                                    int64_t chunk, float* y) {
    const auto [keys, values, length, row] = memory;
    for (int64_t t = tokens.begin; chunk == 0 && t < tokens.end; ++t) {
      prefetch_stream(reinterpret_cast<const std::byte*>(values + t * row.bytes()), 2 * kLineBytes);
      const float scale = CacheRow::scale_of(values + t * row.bytes());
      HWY_UNROLL(4) for (int i = 0; i < Count; ++i) weights[i * length + t] *= scale;
    }
    Floats sums[Count][kChunkVectors];
    HWY_UNROLL(4) for (int i = 0; i < Count; ++i) {
      Floats total = all(0);
      for_each_vector(tokens.end - tokens.begin, [&](auto load, auto /*store*/) HWY_ATTR {
        total = hn::Add(total, load(weights + i * length + tokens.begin));
      });
      const Floats shift = hn::Mul(hn::SumOfLanes(kF32, total), all(-row.center()));
      HWY_UNROLL(4) for (Floats& sum : sums[i]) sum = shift;
    }
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      HWY_UNROLL(4) for (int v = 0; v < kChunkVectors; ++v) {
        const Floats codes = codes_of(values + t * row.bytes(), chunk, v);
        HWY_UNROLL(4)
        for (int i = 0; i < Count; ++i)
          sums[i][v] = hn::MulAdd(codes, all(weights[i * length + t]), sums[i][v]);
      }
    }
    HWY_UNROLL(4) for (int i = 0; i < Count; ++i) {
      HWY_UNROLL(4) for (int v = 0; v < kChunkVectors; ++v) {
        float* const part = y + i * row.size + column_of(chunk, v, row.size);
        hn::StoreU(hn::Add(sums[i][v], hn::LoadU(kF32, part)), kF32, part);
      }
    }
  }
};

template <int Bits>
void attend_to_codes(const float* queries, int64_t count, const QuantizedMemory& memory,
                     float* scores, float* y) {
  constexpr std::array kForCount = {CodeAttention<Bits, 1>::attend, CodeAttention<Bits, 2>::attend,
                                    CodeAttention<Bits, 3>::attend};
  for (int64_t i = 0; i < count; i += std::ssize(kForCount)) {
    kForCount.at(std::min(count - i, std::ssize(kForCount)) - 1)(
        queries + i * memory.row.size, memory, scores, y + i * memory.row.size);
  }
}

/// Heads of an unusual size are dequantized piece by piece.
inline HWY_FLATTEN void attend_quantized(const float* queries, int64_t count,
                                         const QuantizedMemory& memory, float* scratch, float* y) {
  const CacheRow row = memory.row;
  if (row.size % (CodeAttention<8, 1>::kChunkVectors * kLanes) == 0)
    return (row.bits == 8 ? attend_to_codes<8> : attend_to_codes<4>)(queries, count, memory,
                                                                     scratch, y);
  const auto floats_of = [&](const uint8_t* rows, int64_t some) HWY_ATTR {
    decode_cache_rows(row, rows, some, scratch);
    return scratch;
  };
  attend_in_pieces<uint8_t>(queries, count, row.size, memory.length, {memory.keys, row.bytes()},
                            {memory.values, row.bytes()}, floats_of, scratch + kLanes * row.size,
                            y);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
