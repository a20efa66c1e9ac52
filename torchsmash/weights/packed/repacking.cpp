#include "torchsmash/weights/packed/repacking.h"

#include <ATen/ATen.h>

#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/stored_rows.h"
#include "torchsmash/weights/format/trellis.h"

namespace torchsmash {
namespace {

using kernels::Cell;
using kernels::kPanelRows;
using kernels::Levels;
using kernels::Order;
using kernels::PanelLayout;

/// Calls `visit(index, row, floats)` for each row, with scratch that has a float for each group.
/// A thread takes whole panels, since their rows share the words of a mask.
template <typename Visit>
void for_each_row(const PanelLayout& layout, const CompressedWeight& weight, const Visit& visit) {
  for_rows(layout.panels(), kPanelRows * layout.columns, [&](int64_t begin, int64_t end) {
    Row row(weight);
    std::vector<float> floats(layout.groups());
    for (int64_t index = begin * kPanelRows; index < std::min(end * kPanelRows, layout.rows);
         ++index) {
      visit(index, row, floats);
    }
  });
}

at::Tensor contiguous_or_undefined(const at::Tensor& part, at::ScalarType type) {
  return part.defined() ? part.to(type).contiguous() : part;
}

/// Gives `weight` empty dense parts, with scales and offsets in f32.
void allocate_parts(const PanelLayout& layout, CompressedWeight& weight) {
  if (!layout.has_codes()) {
    weight.values =
        at::empty({layout.rows, layout.columns}, layout.cell == Cell::kFloat32   ? at::kFloat
                                                 : layout.cell == Cell::kFloat16 ? at::kHalf
                                                                                 : at::kBFloat16);
    return;
  }
  weight.group_size = layout.group_size;
  weight.values = at::empty({layout.rows, packed_bytes(layout.columns, weight.bits)}, at::kByte);
  weight.scales = at::empty({layout.rows, layout.groups()}, at::kFloat);
  if (layout.levels == Levels::kOffset) weight.offsets = at::empty_like(weight.scales);
  if (layout.levels == Levels::kTable && (weight.codec.empty() || codec_of(weight).part != nullptr))
    weight.codebook = at::tensor(at::ArrayRef(layout.table));
  if (layout.levels == Levels::kTrellis) weight.codebook = codebook_of(layout.trellis, weight.bits);
  if (layout.levels == Levels::kZeroPoint) {
    weight.zero_points =
        at::empty({layout.rows, packed_bytes(layout.groups(), weight.bits)}, at::kByte);
  }
}

/// Whether thresholds leave zeros in what the kernel reads, and the columns are long enough for
/// the memory to gain from skipping them.
bool skips_inputs(const CompressedWeight& weight) {
  constexpr int64_t kMinColumnBytes = 384;
  if (!weight.input_thresholds.defined() || weight.rotation != 0 || is_sparse(weight) ||
      weight.shape.size() != 2)
    return false;
  const bool has_kernel =
      !has_codes(weight) ||
      (weight.bits % 4 == 0 && weight.activations == Activations::kInt8 &&
       weight.input_range.bits == 0 && codec_of(weight).levels != Levels::kTable);
  return has_kernel && weight.rows() * weight.bits / 8 >= kMinColumnBytes;
}

/// A matrix so tall and narrow is nearly always an embedding, whose lookups would read a line of a
/// panel for every four bytes.
PanelLayout by_row_if_embedding(const CompressedWeight& weight, const PanelLayout& layout) {
  constexpr int64_t kMaxColumns = 256;
  constexpr int64_t kMinRowsForEachColumn = 64;
  PanelLayout by_row = layout;
  by_row.order = Order::kByRow;
  if (weight.shape.size() != 2 || layout.order != Order::kDense) return layout;
  if (by_row.row_bytes() > kernels::kMaxByRowBytes) {
    // Wide rows of floats multiply about as fast as panels, so a language model's head loses
    // nothing.
    constexpr int64_t kMinWords = 20'000;
    const bool is_vocabulary = layout.rows >= std::max(kMinWords, 8 * layout.columns);
    return is_vocabulary && !layout.has_codes() && layout.columns % kernels::kLineLanes == 0
               ? by_row
               : layout;
  }
  const bool is_embedding =
      layout.columns <= kMaxColumns &&
      layout.rows >= kMinRowsForEachColumn * std::max<int64_t>(layout.columns, kernels::kLongBlock);
  return is_embedding ? by_row : layout;
}

/// Whether `Order::kTwoOfFour` can hold the weight, and in no more bytes.
bool holds_as_pairs(const CompressedWeight& weight, PanelLayout layout) {
  layout.order = Order::kTwoOfFour;
  const auto [kept, run] = weight.pattern;
  if (!weight.positions.defined() || kept > std::min(2, run / 2) ||
      layout.block() != kernels::kLongBlock)
    return false;
  if (!layout.has_codes()) return 2 * kept == run;
  return (weight.bits == 4 || weight.bits > 5) && layout.levels != Levels::kTable &&
         (layout.groups() == 1 || layout.group_size % 4 == 0);
}

}  // namespace

PanelLayout layout_of(const CompressedWeight& weight) {
  PanelLayout layout{.rows = weight.rows(), .columns = weight.columns()};
  if (skips_inputs(weight)) layout.order = Order::kByColumn;
  if (!has_codes(weight)) {
    layout.cell = weight.bits == 32                          ? Cell::kFloat32
                  : weight.values.scalar_type() == at::kHalf ? Cell::kFloat16
                                                             : Cell::kBFloat16;
    layout.group_size = layout.columns;
    if (is_sparse(weight))
      layout.order = holds_as_pairs(weight, layout) ? Order::kTwoOfFour : Order::kMasked;
    layout.kept = weight.values.numel();
    return by_row_if_embedding(weight, layout);
  }

  layout.group_size = weight.group_size;
  layout.float32_scales = weight.scales.scalar_type() == at::kFloat;

  layout.levels = codec_of(weight).levels;
  if (layout.levels == Levels::kTrellis) {
    layout.bits = weight.bits;
    layout.order = Order::kDense;
    layout.center = kernels::trellis_center(weight.bits);
    layout.trellis = trellis_of(weight.codebook);
    return layout;
  }
  if (layout.levels == Levels::kCentered) layout.center = 1 << (weight.bits - 1);
  if (layout.levels == Levels::kTable)
    std::copy_n(level_table(weight).contiguous().data_ptr<float>(), 16, layout.table.begin());
  if (is_sparse(weight) && !has_zero_level(weight)) {
    layout.order = Order::kMasked;
  } else if (holds_as_pairs(weight, layout)) {
    layout.order = Order::kTwoOfFour;
  }
  const bool takes_any_width =
      layout.block() == kernels::kLongBlock && layout.order != Order::kTwoOfFour;
  layout.bits = takes_any_width ? weight.bits : weight.bits <= 4 ? 4 : 8;
  return by_row_if_embedding(weight, layout);
}

void to_panels(const CompressedWeight& weight, const kernels::Panels& panels) {
  const PanelLayout& layout = panels.layout;
  const StoredRows stored(weight);
  if (layout.is_masked()) {
    for_each_row(layout, weight, [&](int64_t index, Row& row, std::vector<float>&) {
      stored.read_kept(index, row);
      pack_mask(panels, index, row.kept.data());
    });
  }
  if (layout.is_squeezed()) build_index(panels);
  const at::Tensor scales = contiguous_or_undefined(weight.scales, at::kFloat);
  const at::Tensor offsets = contiguous_or_undefined(weight.offsets, at::kFloat);
  for_each_row(layout, weight, [&](int64_t index, Row& row, std::vector<float>& floats) {
    stored.read(index, row);
    if (scales.defined()) pack_groups(layout, index, row_of<float>(scales, index), panels.scales());
    if (offsets.defined())
      pack_groups(layout, index, row_of<float>(offsets, index), panels.shifts());
    if (weight.zero_points.defined()) {
      std::ranges::copy(row.zeros, floats.begin());
      pack_groups(layout, index, floats.data(), panels.shifts());
    }
    pack_row(panels, index, row.elements.data());
  });
}

CompressedWeight from_panels(const kernels::Panels& panels, CompressedWeight weight,
                             const Encoding& encoding) {
  const PanelLayout& layout = panels.layout;
  allocate_parts(layout, weight);
  const bool is_dense = encoding.kind == Encoding::Kind::kDense;
  const at::Tensor kept =
      at::empty({is_dense ? 0 : layout.rows, packed_bytes(layout.columns, 1)}, at::kByte);
  for_each_row(layout, weight, [&](int64_t index, Row& row, std::vector<float>& floats) {
    if (layout.is_masked()) unpack_mask(panels, index, row.kept.data());
    if (!is_dense) pack_bits(row.kept, 1, row_of<uint8_t>(kept, index));
    if (!layout.has_codes())
      return unpack_row(panels, index, row_of<uint8_t>(weight.values, index));
    unpack_row(panels, index, row.elements.data());
    pack_bits(row.elements, weight.bits, row_of<uint8_t>(weight.values, index));
    unpack_groups(layout, index, panels.scales(), row_of<float>(weight.scales, index));
    if (weight.offsets.defined()) {
      unpack_groups(layout, index, panels.shifts(), row_of<float>(weight.offsets, index));
    }
    if (weight.zero_points.defined()) {
      unpack_groups(layout, index, panels.shifts(), floats.data());
      std::ranges::transform(floats, row.zeros.begin(),
                             [](float zero) { return static_cast<uint8_t>(zero); });
      pack_bits(row.zeros, weight.bits, row_of<uint8_t>(weight.zero_points, index));
    }
  });
  const at::ScalarType type = layout.float32_scales ? at::kFloat : at::kHalf;
  weight.scales = contiguous_or_undefined(weight.scales, type);
  weight.offsets = contiguous_or_undefined(weight.offsets, type);
  return encode(std::move(weight), kept, encoding);
}

}  // namespace torchsmash
