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

/// Multiplies a team of inputs by two vectors of rows.
HWY_INLINE void multiply_in_place(const float* const* x, std::span<const int64_t> places,
                                  Rows<const float> columns, Rows<float> y) {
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
  each<kTeam>([&](int i) HWY_ATTR {
    each<2>([&](int v) HWY_ATTR { hn::Store(sums[i][v], kF32, y[i] + v * kLanes); });
  });
}

inline HWY_FLATTEN void matmul_direct(Rows<const float> columns, const FloatPatches& patches,
                                      const Output& out) {
  constexpr int64_t kInputs = 24;
  constexpr int64_t kRows = 128;
  HWY_ALIGN float sums[kInputs][kRows];
  const int64_t all_inputs = std::ssize(patches.starts);
  for (int64_t input = 0; input < all_inputs; input += kInputs) {
    const int64_t count = std::min(kInputs, all_inputs - input);
    const float* x[kInputs];
    for (int64_t i = 0; i < kInputs; ++i)
      x[i] = patches.x + patches.starts[input + std::min(i, count - 1)];
    for (int64_t first = out.rows.begin; first < out.rows.end; first += kRows) {
      const int64_t end = std::min(first + kRows, out.rows.end);
      for (int64_t i = 0; i < count; i += kTeam) {
        for (int64_t row = first; row < end; row += int64_t{2} * kLanes) {
          multiply_in_place(x + i, patches.places, {columns.data + row, columns.stride},
                            {&sums[i][row - first], kRows});
        }
      }
      finish_sums({sums[0], kRows}, count, out.narrowed({first, end}, input));
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
