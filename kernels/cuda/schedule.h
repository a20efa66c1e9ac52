// How a product is shared among blocks and warps, and what a block keeps in shared memory.
#pragma once

#include <algorithm>

#include "kernels/cuda/tile_layout.h"

namespace torchsmash::kernels::cuda {

/// Inputs lie in shared memory as panels of 64 columns, with a row of this size for each input.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelAlignment = 8 * kPanelRowBytes;

inline constexpr int kMaxStages = 4;

/// Whether a block with this many octets of inputs multiplies with `wgmma`.
constexpr bool uses_warpgroups(int octets) { return octets >= 8; }

/// The four warps of a warpgroup need the same inputs.
constexpr int least_bands(int octets) { return uses_warpgroups(octets) ? 4 : 1; }

/// A `wgmma` of the last step may still be reading its stage.
constexpr int least_stages(int octets) { return uses_warpgroups(octets) ? 3 : 2; }

/// A block takes `bands` bands of the weight and `8 * octets` inputs. If it has fewer bands than
/// warps, it works on several slices of columns side by side, each a tile wide.
struct Schedule {
  int octets = 1;  ///< 1, 2 or 4; with `wgmma`, 8 or 16.
  int bands = 1;   ///< 1, 2, 4 or 8; with `wgmma`, 4 or 8.
  int splits = 1;  ///< Blocks that share the columns of a row.
  int stages = 2;  ///< Of the ring in shared memory; with `wgmma`, 3 or more.

  constexpr int slices() const { return kWarps / bands; }
  constexpr int inputs() const { return 8 * octets; }

  /// The blocks that cover the rows from `begin` to `end`, for one split and one set of inputs.
  constexpr int blocks(int begin, int end) const {
    return ceil_div(ceil_div(end, kBandRows) - begin / kBandRows, bands);
  }

  /// A stage holds the inputs of each slice, and then each warp's tile and scales.
  constexpr int input_bytes(const TileLayout& layout) const {
    return 2 * slices() * inputs() * layout.shape().columns;
  }
  constexpr int stage_bytes(const TileLayout& layout) const {
    const int bytes = input_bytes(layout) + kWarps * (layout.shape().bytes + layout.scale_bytes());
    return ceil_div(bytes, kPanelAlignment) * kPanelAlignment;
  }

  /// In the end the ring makes way for sums [slice][input][row], padded to spread over the banks.
  constexpr int sums_width() const { return bands * kBandRows + 4; }

  constexpr int shared_bytes(const TileLayout& layout) const {
    return std::max(stages * stage_bytes(layout), 4 * slices() * inputs() * sums_width());
  }
};

}  // namespace torchsmash::kernels::cuda
