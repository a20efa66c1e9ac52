#include "torchsmash/sparsity/blocks.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

BlockShape clipped(BlockShape block, at::IntArrayRef sizes) {
  return {std::min(block[0], sizes[0]), std::min(block[1], sizes[1])};
}

/// For the few elements of an N:M run, counting is several times as fast as sorting.
void rank(const std::vector<float>& scores, std::vector<int32_t>& order,
          std::vector<int32_t>& ranks) {
  constexpr int32_t kMaxToCount = 32;
  const auto count = static_cast<int32_t>(scores.size());
  ranks.assign(count, 0);
  if (count <= kMaxToCount) {
    for (int32_t i = 1; i < count; ++i) {
      for (int32_t j = 0; j < i; ++j) ++ranks[scores[j] <= scores[i] ? i : j];
    }
    return;
  }
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t i) { return scores[i]; });
  for (int32_t i = 0; i < count; ++i) ranks[order[i]] = i;
}

}  // namespace

at::Tensor block_means(const at::Tensor& scores, BlockShape block) {
  if (block == BlockShape{1, 1}) return scores;
  block = clipped(block, scores.sizes());
  return at::avg_pool2d(scores.unsqueeze(0), block, block, 0, /*ceil_mode=*/true).squeeze(0);
}

at::Tensor fill_blocks(const at::Tensor& by_block, BlockShape block, at::IntArrayRef sizes) {
  block = clipped(block, sizes);
  at::Tensor filled = by_block;
  for (int64_t axis = 1; axis >= 0; --axis) {
    if (block.at(axis) == 1) continue;
    filled = filled.repeat_interleave(block.at(axis), axis).slice(axis, 0, sizes[axis]);
  }
  return filled;
}

at::Tensor ranks_in_blocks(const at::Tensor& scores, BlockShape block) {
  block = clipped(block, scores.sizes());
  const at::Tensor matrix = scores.cpu().contiguous();
  const at::Tensor result = at::empty(matrix.sizes(), at::kInt);
  const auto* const in = matrix.data_ptr<float>();
  auto* const out = result.data_ptr<int32_t>();
  const int64_t rows = matrix.size(0);
  const int64_t columns = matrix.size(1);
  for_rows((rows + block[0] - 1) / block[0], block[0] * columns, [&](int64_t begin, int64_t end) {
    std::vector<float> values;
    std::vector<int32_t> order;
    std::vector<int32_t> ranks;
    for (int64_t top = begin * block[0]; top < end * block[0]; top += block[0]) {
      for (int64_t left = 0; left < columns; left += block[1]) {
        const auto for_each_element = [&](const auto& visit) {
          for (int64_t row = top; row < std::min(top + block[0], rows); ++row) {
            for (int64_t column = left; column < std::min(left + block[1], columns); ++column) {
              visit(row * columns + column);
            }
          }
        };
        values.clear();
        for_each_element([&](int64_t at) { values.push_back(in[at]); });
        rank(values, order, ranks);
        const int32_t* next = ranks.data();
        for_each_element([&](int64_t at) { out[at] = *next++; });
      }
    }
  });
  return result.to(scores.device());
}

}  // namespace torchsmash
