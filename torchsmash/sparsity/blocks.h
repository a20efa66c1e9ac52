// Blocks that tile a matrix of scores from its first element. Those at its edges may be smaller.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace torchsmash {

/// The rows and columns of a block. Both are at least 1.
using BlockShape = std::array<int64_t, 2>;

/// The mean of each block's own elements.
at::Tensor block_means(const at::Tensor& scores, BlockShape block);

/// Expands one value per block to every element of a matrix of `sizes`.
at::Tensor fill_blocks(const at::Tensor& by_block, BlockShape block, at::IntArrayRef sizes);

/// Each element's rank within its block, from 0 for the lowest. In a tie, the first element ranks
/// lower.
at::Tensor ranks_in_blocks(const at::Tensor& scores, BlockShape block);

}  // namespace torchsmash
