// What the host decides before a launch.
#include <algorithm>

#include "kernels/cuda/kernels.h"

namespace torchsmash::kernels::cuda {

std::optional<TileLayout> tile_layout_for(const StoredWeight& weight) {
  if (weight.bitmask != nullptr || weight.codebook != nullptr) return std::nullopt;
  const bool is_2of4 = weight.kept == 2 && weight.run == 4;
  TileLayout layout{.rows = weight.rows, .columns = weight.columns};
  if (weight.bits > 8) {
    layout.format = Format::kSparseHalf;
    layout.value_type = weight.values.type;
    return is_2of4 && weight.bits == 16 ? std::optional(layout) : std::nullopt;
  }
  layout.format = weight.bits > 4 ? Format::kInt8 : is_2of4 ? Format::kSparseInt4 : Format::kInt4;
  layout.group_size =
      weight.group_size == weight.columns ? ceil_div(weight.columns, 128) * 128 : weight.group_size;
  if (weight.scales.type != Type::kF16 ||
      (layout.group_size != 32 && layout.group_size != 64 && layout.group_size % 128 != 0))
    return std::nullopt;
  if (weight.offsets.data != nullptr) {
    // Dense tiles need a code for zero, to fill the holes of a pattern.
    if (weight.run != 0 && !layout.shape().is_sparse) return std::nullopt;
    layout.zero = Zero::kOffsets;
  } else if (weight.zero_points != nullptr) {
    layout.zero = Zero::kPoints;
  } else {
    layout.fixed_zero = 1 << (weight.bits - 1);
  }
  return layout;
}

int splits_for(const Target& target, const Product& product) {
  // In steps, and guessed: what a block takes to start and end, and what the sum over splits takes.
  constexpr int kOverhead = 2;
  const BlockShape block(product.inputs);
  const int steps = ceil_div(product.weight.layout.tiles_across(), block.across);
  const int blocks = block.blocks(product.begin, product.end);
  const auto time_with = [&](int splits) {
    const int waves = ceil_div(blocks * splits, target.processors);
    return waves * (ceil_div(steps, splits) + kOverhead) + (splits > 1 ? kOverhead : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(steps, 16); ++splits) {
    if (time_with(splits) < time_with(best)) best = splits;
  }
  return best;
}

}  // namespace torchsmash::kernels::cuda
