#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// How a group's quantization levels are fitted to its values. All grids but `kIq4Nl`, `kOffset`
/// and `kTrellis` keep zeros exact.
enum class Grid {
  kSymmetric,  ///< The value of largest magnitude, with its sign, lands on the lowest code,
               ///< or at 8 bits near it, where the group's error is least.
  kZeroPoint,  ///< Asymmetric, with an integer zero point. The range is extended to include zero.
  kOffset,     ///< Asymmetric, with a float offset. The codes span the exact range.
  kNf4,
  kIq4Nl,
  kGgmlQ4,   ///< Q4_0 with ggml's own arithmetic, so that ties fall the same way.
  kGgmlQ8,   ///< Q8_0 with ggml's own arithmetic.
  kTrellis,  ///< Each column is coded as a whole; see `TrellisWriter`.
};

struct QuantScheme {
  Grid grid = Grid::kSymmetric;
  int bits = 4;
  int64_t group_size = 32;  ///< A size above the row length means per-channel quantization.

  bool operator==(const QuantScheme&) const = default;
};

inline bool is_ggml(Grid grid) { return grid == Grid::kGgmlQ4 || grid == Grid::kGgmlQ8; }

/// Returns the grid's codebook, or null for uniform levels.
const CodebookLevels* levels_of(Grid grid);

/// Returns f16 if that can hold the scales [rows, groups], and otherwise f32.
at::ScalarType scale_type(const at::Tensor& scales, Grid grid);

/// Applies group-wise round-to-nearest (RTN) quantization to a finite weight. Scales are f16, or
/// f32 where f16 cannot hold them. For `kOffset` and `kTrellis`, see `quantize_rtn`.
CompressedWeight quantize_to_nearest(const at::Tensor& weight, std::vector<int64_t> axes,
                                     const QuantScheme& format);

/// Applies per-row min-max quantization to a finite matrix, as PyTorch does for embeddings. Each
/// row has an f32 offset and an f32 scale, and zero need not be among its levels.
CompressedWeight quantize_rows_min_max(const at::Tensor& matrix, int bits);

}  // namespace torchsmash
