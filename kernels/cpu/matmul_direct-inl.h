// The float GEMM for short inputs, which it reads in place. Copying those, as im2col and padding
// do, would cost as much as multiplying them.
#if defined(TORCHSMASH_MATMUL_DIRECT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_MATMUL_DIRECT_INL_H
#undef TORCHSMASH_MATMUL_DIRECT_INL_H
#else
#define TORCHSMASH_MATMUL_DIRECT_INL_H
#endif

#include "kernels/cpu/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// Multiplies a team of inputs by two vectors of rows, and calls `store(i, v, sums)`.
template <typename Store>
HWY_INLINE void multiply_in_place(const float* const* x, std::span<const int64_t> places,
                                  Rows<const float> columns, const Store& store) {
  Floats sums[kTeam][2];
  each<kTeam>([&](int i) HWY_ATTR { sums[i][0] = sums[i][1] = all(0); });
  const float* column = columns.data;
  HWY_UNROLL(1) for (const int64_t place : places) {
    const Floats weights[] = {hn::LoadU(kF32, column), hn::LoadU(kF32, column + kLanes)};
    each<kTeam>([&](int i) HWY_ATTR {
      const Floats input = all(x[i][place]);
      each<2>([&](int v) HWY_ATTR { sums[i][v] = hn::MulAdd(input, weights[v], sums[i][v]); });
    });
    column += columns.stride;
  }
  each<kTeam>([&](int i) HWY_ATTR { each<2>([&](int v) HWY_ATTR { store(i, v, sums[i][v]); }); });
}

/// Computes whole teams and whole pairs of vectors, whose epilogue is a `ClampedAffine` to floats.
inline HWY_NOINLINE HWY_FLATTEN void multiply_and_finish(Rows<const float> columns,
                                                         const float* const* x, int64_t count,
                                                         std::span<const int64_t> places,
                                                         const Output& out) {
  for (int64_t row = 0; row < out.rows.end - out.rows.begin; row += int64_t{2} * kLanes) {
    const ClampedAffine epilogues[] = {ClampedAffine::of(out, row),
                                       ClampedAffine::of(out, row + kLanes)};
    for (int64_t first = 0; first < count; first += kTeam) {
      const Rows<float> y = {out.y + first * out.stride + row, out.stride};
      multiply_in_place(x + first, places, {columns.data + out.rows.begin + row, columns.stride},
                        [&](int i, int v, Floats sums)
                            HWY_ATTR { hn::StoreU(epilogues[v](sums), kF32, y[i] + v * kLanes); });
    }
  }
}

inline HWY_FLATTEN void matmul_direct(Rows<const float> columns, const FloatPatches& patches,
                                      const Output& out) {
  constexpr int64_t kInputs = 24;
  constexpr int64_t kRows = 128;
  HWY_ALIGN float sums[kInputs][kRows];
  const bool finishes = ClampedAffine::suits(out) && out.y != nullptr &&
                        (out.rows.end - out.rows.begin) % (2 * kLanes) == 0;
  const int64_t all_inputs = std::ssize(patches.starts);
  for (int64_t input = 0; input < all_inputs; input += kInputs) {
    const int64_t count = std::min(kInputs, all_inputs - input);
    const float* x[kInputs];
    for (int64_t i = 0; i < kInputs; ++i)
      x[i] = patches.x + patches.starts[input + std::min(i, count - 1)];
    if (finishes && count % kTeam == 0) {
      multiply_and_finish(columns, x, count, patches.places, out.narrowed(out.rows, input));
      continue;
    }
    for (int64_t first = out.rows.begin; first < out.rows.end; first += kRows) {
      const int64_t end = std::min(first + kRows, out.rows.end);
      for (int64_t team = 0; team < count; team += kTeam) {
        for (int64_t row = first; row < end; row += int64_t{2} * kLanes) {
          multiply_in_place(x + team, patches.places, {columns.data + row, columns.stride},
                            [&](int i, int v, Floats values) HWY_ATTR {
                              hn::Store(values, kF32, &sums[team + i][row - first + v * kLanes]);
                            });
        }
      }
      finish_sums({sums[0], kRows}, count, out.narrowed({first, end}, input));
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
