#include "torchsmash/weights/packed/merged_groups.h"

#include <ATen/ATen.h>

#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// Each row's codes move to its group's place among `count` times as many input channels.
CompressedWeight widened(const CompressedWeight& narrow, int64_t groups, int64_t count) {
  const int64_t channels = narrow.shape[1];
  CompressedWeight wide = narrow;
  wide.shape[1] *= count;
  wide.group_size = wide.columns();
  wide.values =
      at::zeros({wide.rows(), kernels::divide_up(wide.columns() * wide.bits, 8)}, at::kByte);
  if (narrow.input_scales.defined()) wide.input_scales = narrow.input_scales.repeat(count);
  std::vector<uint8_t> own(narrow.columns());
  std::vector<uint8_t> all(wide.columns());
  for (int64_t row = 0; row < wide.rows(); ++row) {
    unpack_bits(row_of<uint8_t>(narrow.values, row), narrow.bits, own);
    std::ranges::fill(all, 1 << (wide.bits - 1));
    const int64_t place = row / (wide.rows() / groups) % count * channels;
    for (int64_t column = 0; column < std::ssize(own); column += channels)
      std::copy_n(&own[column], channels, &all[column * count + place]);
    pack_bits(all, wide.bits, row_of<uint8_t>(wide.values, row));
  }
  return wide;
}

}  // namespace

std::shared_ptr<const PackedWeight> with_merged_groups(const PackedWeight& packed,
                                                       int64_t& groups) {
  constexpr int64_t kMostGroups = 16;
  constexpr int64_t kLeastRows = 16;
  const int64_t rows = packed.rows() / groups;
  if (rows >= kLeastRows || is_depthwise(packed.shape(), groups)) return nullptr;
  for (int64_t count = 2; count <= kMostGroups; ++count) {
    if (groups % count != 0 || count * rows < kLeastRows) continue;
    const CompressedWeight narrow = packed.unpack();
    if (is_sparse(narrow)) return nullptr;
    auto wide = std::make_shared<PackedWeight>(widened(narrow, groups, count));
    groups /= count;
    return wide;
  }
  return nullptr;
}

}  // namespace torchsmash
