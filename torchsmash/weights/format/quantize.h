#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// How a group's levels are fitted to its values. All but `kIq4Nl` and `kOffset` keep zeros exact.
enum class Grid {
  kSymmetric,  ///< The value of largest magnitude, with its sign, lands on the lowest code,
               ///< or at 8 bits near it, where the group's error is least.
  kZeroPoint,  ///< The codes span the values' range, stretched to hold zero.
  kOffset,     ///< The codes span the range itself, from a float offset.
  kNf4,
  kIq4Nl,
  kGgmlQ4,  ///< Q4_0 with ggml's own arithmetic, so that ties fall the same way.
  kGgmlQ8,  ///< Q8_0 likewise.
};

struct QuantScheme {
  Grid grid = Grid::kSymmetric;
  int bits = 4;
  int64_t group_size = 32;  ///< A larger one than a row's length means the whole row.

  bool operator==(const QuantScheme&) const = default;
};

inline bool is_ggml(Grid grid) { return grid == Grid::kGgmlQ4 || grid == Grid::kGgmlQ8; }

/// Null for even levels.
const CodebookLevels* levels_of(Grid grid);

/// Rounds each value of a finite weight to the nearest level of its group. Scales are f16, or f32
/// where f16 cannot hold them. For `kOffset`, see `CodeWriter`.
CompressedWeight quantize_to_nearest(const at::Tensor& weight, std::vector<int64_t> axes,
                                     const QuantScheme& format);

/// Rounds a finite matrix as PyTorch does embedding tables: each row's codes span its own range,
/// from an f32 offset in steps of an f32 scale. Zero need not be among the levels.
CompressedWeight quantize_rows_min_max(const at::Tensor& matrix, int bits);

}  // namespace torchsmash
