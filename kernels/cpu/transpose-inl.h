// Moves an image between channels-first and channels-last.
#if defined(TORCHSMASH_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_TRANSPOSE_INL_H
#undef TORCHSMASH_TRANSPOSE_INL_H
#else
#define TORCHSMASH_TRANSPOSE_INL_H
#endif

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// Zipping row i with row i + half, once for each bit of the size, transposes a square.
HWY_INLINE void transpose_square(const float* from, int64_t from_stride, float* to,
                                 int64_t to_stride) {
  Floats rows[kLanes];
  HWY_UNROLL(16) for (int i = 0; i < kLanes; ++i) rows[i] = hn::LoadU(kF32, from + i * from_stride);
  HWY_UNROLL(4) for (int size = 1; size < kLanes; size *= 2) {
    Floats zipped[kLanes];
    HWY_UNROLL(8) for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = hn::InterleaveWholeLower(kF32, rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = hn::InterleaveWholeUpper(kF32, rows[i], rows[i + kLanes / 2]);
    }
    HWY_UNROLL(16) for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  HWY_UNROLL(16) for (int i = 0; i < kLanes; ++i) hn::StoreU(rows[i], kF32, to + i * to_stride);
}

inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  if (rows == 3 && to_stride == 3 && columns >= kLanes) {  // The colours of an image.
    for (int64_t left = 0; left < columns; left += kLanes) {
      const int64_t column = std::min(left, columns - kLanes);
      const auto load = [&](int row)
                            HWY_ATTR { return hn::LoadU(kF32, from + row * from_stride + column); };
      hn::StoreInterleaved3(load(0), load(1), load(2), kF32, to + 3 * column);
    }
    return;
  }
  if (rows < kLanes || columns < kLanes) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column)
        to[column * to_stride + row] = from[row * from_stride + column];
    }
    return;
  }
  // The last squares overlap their neighbours.
  for (int64_t top = 0; top < rows; top += kLanes) {
    const int64_t row = std::min(top, rows - kLanes);
    for (int64_t left = 0; left < columns; left += kLanes) {
      const int64_t column = std::min(left, columns - kLanes);
      transpose_square(from + row * from_stride + column, from_stride,
                       to + column * to_stride + row, to_stride);
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
