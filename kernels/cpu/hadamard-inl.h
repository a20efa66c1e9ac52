// The fast Walsh-Hadamard transform, with which a layer rotates its inputs.
#if defined(TORCHSMASH_HADAMARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_HADAMARD_INL_H
#undef TORCHSMASH_HADAMARD_INL_H
#else
#define TORCHSMASH_HADAMARD_INL_H
#endif

#include <cmath>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// Runs the rounds whose pairs lie within one vector.
HWY_INLINE Floats rotate_lanes(Floats x, int64_t block) {
  const auto butterfly = [&](int half, Floats partners) HWY_ATTR {
    const Ints is_high = hn::And(hn::Iota(kI32, 0), hn::Set(kI32, half));
    const Ints signs = hn::Mul(is_high, hn::Set(kI32, INT32_MIN / half));
    x = hn::Add(partners, hn::Xor(x, hn::BitCast(kF32, signs)));
  };
  butterfly(1, hn::Reverse2(kF32, x));
  if (block > 2) butterfly(2, hn::Shuffle1032(x));
#if HWY_MAX_BYTES >= 32
  if (block > 4) butterfly(4, hn::SwapAdjacentBlocks(x));
#endif
#if HWY_MAX_BYTES >= 64
  if (block > 8) butterfly(8, hn::ConcatLowerUpper(kF32, x, x));
#endif
  return x;
}

/// Runs the rounds that combine `Count` vectors, which lie `gap` floats apart.
template <int Count, typename Load>
HWY_INLINE void rotate_vectors(const Load& load, int64_t first, int64_t gap, float* y) {
  Floats x[Count];
  HWY_UNROLL(8) for (int i = 0; i < Count; ++i) x[i] = load(first + i * gap);
  HWY_UNROLL(3) for (int half = 1; half < Count; half *= 2) {
    HWY_UNROLL(8) for (int i = 0; i < Count; ++i) {
      if ((i & half) != 0) continue;
      const Floats difference = hn::Sub(x[i], x[i + half]);
      x[i] = hn::Add(x[i], x[i + half]);
      x[i + half] = difference;
    }
  }
  HWY_UNROLL(8) for (int i = 0; i < Count; ++i) hn::StoreU(x[i], kF32, y + first + i * gap);
}

/// Runs up to three rounds over `size` floats, from the round whose pairs are `gap` apart.
template <typename Load>
HWY_INLINE void rotate_rounds(const Load& load, int64_t size, int64_t gap, int64_t block,
                              float* y) {
  const auto run = [&]<int Count>() HWY_ATTR {
    for (int64_t start = 0; start < size; start += Count * gap) {
      for (int64_t i = 0; i < gap; i += kLanes) rotate_vectors<Count>(load, start + i, gap, y);
    }
  };
  if (block >= 8 * gap) return run.template operator()<8>();
  if (block == 4 * gap) return run.template operator()<4>();
  run.template operator()<2>();
}

inline void hadamard(const float* x, int64_t count, int64_t size, const float* scales,
                     int64_t block, float* y) {
  const Floats norm = hn::Set(kF32, static_cast<float>(1 / std::sqrt(static_cast<double>(block))));
  for (; count > 0; --count, x += size, y += size) {
    const auto scaled = [&](const auto& load) HWY_ATTR {
      return hn::Mul(scales == nullptr ? load(x) : hn::Mul(load(x), load(scales)), norm);
    };
    if (block <= kLanes) {
      for_each_vector(size, [&](auto load, auto store) HWY_ATTR {
        store(block == 1 ? scaled(load) : rotate_lanes(scaled(load), block), y);
      });
      continue;
    }
    const auto first_rounds = [&](int64_t i) HWY_ATTR {
      return rotate_lanes(
          scaled([i](const float* from) HWY_ATTR { return hn::LoadU(kF32, from + i); }), kLanes);
    };
    rotate_rounds(first_rounds, size, kLanes, block, y);
    for (int64_t gap = 8 * kLanes; gap < block; gap *= 8)
      rotate_rounds([&](int64_t i) HWY_ATTR { return hn::LoadU(kF32, y + i); }, size, gap, block,
                    y);
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
