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

/// Multiplies a team of inputs, each from `offset` on, by some vectors of rows, and calls
/// `store(i, v, sums)`.
template <int Vectors, typename Store>
HWY_INLINE void multiply_in_place(const float* const* x, int64_t offset,
                                  std::span<const int64_t> places, Rows<const float> columns,
                                  const Store& store) {
  Floats sums[kTeam][Vectors];
  const auto for_each = [](const auto& visit) HWY_ATTR __attribute__((always_inline)) {
    each<kTeam>([&](int i) HWY_ATTR { each<Vectors>([&](int v) HWY_ATTR { visit(i, v); }); });
  };
  for_each([&](int i, int v) HWY_ATTR { sums[i][v] = all(0); });
  const float* inputs[kTeam];
  each<kTeam>([&](int i) { inputs[i] = x[i] + offset; });
  const float* column = columns.data;
  HWY_UNROLL(1) for (const int64_t place : places) {
    Floats weights[Vectors];
    each<Vectors>([&](int v) HWY_ATTR { weights[v] = hn::LoadU(kF32, column + v * kLanes); });
    for_each([&](int i, int v) HWY_ATTR {
      sums[i][v] = hn::MulAdd(all(inputs[i][place]), weights[v], sums[i][v]);
    });
    column += columns.stride;
  }
  for_each([&](int i, int v) HWY_ATTR { store(i, v, sums[i][v]); });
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
      multiply_in_place<2>(
          x + first, 0, places, {columns.data + out.rows.begin + row, columns.stride},
          [&](int i, int v, Floats sums)
              HWY_ATTR { hn::StoreU(epilogues[v](sums), kF32, y[i] + v * kLanes); });
    }
  }
}

/// Writes a team's sums for so many rows, in whole vectors.
HWY_INLINE void sum_rows_in_place(const float* const* x, int64_t offset,
                                  std::span<const int64_t> places, Rows<const float> columns,
                                  int64_t rows, Rows<float> sums) {
  for (int64_t row = 0; row < rows; row += int64_t{2} * kLanes) {
    with_count<2>(divide_up(rows - row, kLanes), [&]<int Vectors>() HWY_ATTR {
      multiply_in_place<Vectors>(x, offset, places, {columns.data + row, columns.stride},
                                 [&](int i, int v, Floats values) HWY_ATTR {
                                   hn::StoreU(values, kF32, sums[i] + row + v * kLanes);
                                 });
    });
  }
}

inline HWY_FLATTEN void matmul_direct(Rows<const float> columns, const FloatPatches& patches,
                                      const Output& out) {
  constexpr int64_t kInputs = 24;
  constexpr int64_t kRows = 128;
  constexpr int64_t kStride = kRows + kLanes;
  HWY_ALIGN float sums[kInputs][kStride];
  const bool has_groups = patches.group_rows > 0;
  const int64_t group_rows = has_groups ? patches.group_rows : kRows;
  const int64_t group_channels = has_groups ? patches.group_channels : 0;
  const int64_t rows_at_once = kRows / group_rows * group_rows;
  const bool finishes = !has_groups && ClampedAffine::suits(out) && out.y != nullptr &&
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
    for (int64_t first = out.rows.begin; first < out.rows.end; first += rows_at_once) {
      const int64_t end = std::min(first + rows_at_once, out.rows.end);
      for (int64_t team = 0; team < count; team += kTeam) {
        // A vector that passes the end of its group is overwritten by the next group's.
        for (int64_t group = first, offset = first / group_rows * group_channels; group < end;
             group += group_rows, offset += group_channels) {
          sum_rows_in_place(
              x + team, offset, patches.places, {columns.data + group, columns.stride},
              std::min(group_rows, end - group), {&sums[team][group - first], kStride});
        }
      }
      finish_sums({sums[0], kStride}, count, out.narrowed({first, end}, input));
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
