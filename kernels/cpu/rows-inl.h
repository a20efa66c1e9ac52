// Tables: decoding single rows, and products with a weight in `Order::kByRow`.
#if defined(TORCHSMASH_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_ROWS_INL_H
#undef TORCHSMASH_ROWS_INL_H
#else
#define TORCHSMASH_ROWS_INL_H
#endif

#include "kernels/cpu/codes-inl.h"
#include "kernels/cpu/streams.h"
#include "kernels/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// Finds the cells of a row of a layout that is dense or by row.
class RowFinder {
 public:
  explicit RowFinder(const Panels& weight)
      : data_(weight.data),
        cell_bytes_(weight.layout.has_codes() ? 4 : weight.layout.float_bytes()),
        row_bytes_(weight.layout.is_by_row() ? weight.layout.row_bytes() : 0),
        panel_bytes_(weight.layout.panel_bytes()) {}

  /// From one word or float of a row to the next, in those.
  int64_t stride() const { return row_bytes_ > 0 ? 1 : kPanelRows; }

  /// The cells of `rows[i]`. Asks for those of a later one.
  HWY_INLINE const std::byte* find(std::span<const int64_t> rows, size_t i) const {
    constexpr size_t kRowsAhead = 12;
    if (row_bytes_ == 0)
      return data_ + rows[i] / kPanelRows * panel_bytes_ + rows[i] % kPanelRows * cell_bytes_;
    for (size_t later = i == 0 ? 0 : i + kRowsAhead; later <= i + kRowsAhead && later < rows.size();
         ++later) {
      const std::byte* const row = data_ + rows[later] * row_bytes_;
      for (int64_t line = 0; line < row_bytes_; line += kLineBytes) hwy::Prefetch(row + line);
      hwy::Prefetch(row + row_bytes_ - 1);
    }
    return data_ + rows[i] * row_bytes_;
  }

 private:
  const std::byte* data_;
  int64_t cell_bytes_;
  int64_t row_bytes_;
  int64_t panel_bytes_;
};

HWY_INLINE void store_first(Floats values, float* to, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(values, kF32, to);
  if (count > 0) hn::StoreN(values, kF32, to, count);
}

template <typename Stored>
void decode_float_rows(const Panels& weight, std::span<const int64_t> rows, float* values) {
  const int64_t columns = weight.layout.columns;
  const RowFinder finder(weight);
  const int64_t stride = finder.stride();
  for (size_t i = 0; i < rows.size(); ++i, values += columns) {
    const std::byte* const cells = finder.find(rows, i);
    for (int64_t first = 0; first < columns; first += kLanes) {
      if (stride == 1 && first + kLanes <= columns) {
        hn::StoreU(load_floats<Stored>(cells + first * sizeof(Stored)), kF32, values + first);
        continue;
      }
      std::byte gathered[kLanes * sizeof(Stored)] = {};
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, columns - first); ++lane) {
        hwy::CopyBytes<sizeof(Stored)>(cells + (first + lane) * stride * sizeof(Stored),
                                       gathered + lane * sizeof(Stored));
      }
      store_first(load_floats<Stored>(gathered), values + first, columns - first);
    }
  }
}

template <int Bits, int Block>
void decode_code_rows(const Panels& weight, std::span<const int64_t> rows, float* values) {
  const PanelLayout layout = weight.layout;
  const RowFinder finder(weight);
  const int64_t stride = finder.stride();
  const std::byte* const scales = weight.scales();
  const std::byte* const shifts = weight.shifts();
  const int64_t row_scales = layout.scale_index(1);
  const int64_t panel_scales = layout.scale_index(kPanelRows);
  const int64_t group_scales = layout.scale_stride();
  const auto load = [&](const std::byte* array, int64_t index) HWY_ATTR {
    if (layout.float32_scales) return hn::Set(kF32, reinterpret_cast<const float*>(array)[index]);
    const hn::Rebind<uint16_t, decltype(kF32)> bits;
    const hn::Rebind<hwy::float16_t, decltype(kF32)> halves;
    return hn::PromoteTo(
        kF32, hn::BitCast(halves, hn::Set(bits, reinterpret_cast<const uint16_t*>(array)[index])));
  };
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto* words = reinterpret_cast<const uint32_t*>(finder.find(rows, i));
    int64_t index = rows[i] / kPanelRows * panel_scales + rows[i] % kPanelRows * row_scales;
    for (int64_t column = 0; column < layout.columns;
         column += layout.group_size, index += group_scales) {
      const Floats scale = load(scales, index);
      const Floats shift = layout.has_shifts() ? load(shifts, index)
                                               : hn::Set(kF32, static_cast<float>(layout.center));
      const int64_t length = std::min(layout.group_size, layout.columns - column);
      for (int64_t first = 0; first < length; first += Block, words += Bits * Block / 32 * stride) {
        const BlockCodes codes = load_streams(Block / 4, Bits, words, stride);
        HWY_UNROLL(8) for (int lane = 0; lane < Block; lane += kLanes) {
          const hn::Rebind<uint8_t, decltype(kF32)> bytes;
          const Ints code = hn::PromoteTo(kI32, hn::LoadU(bytes, codes.data() + lane));
          const Floats level = layout.levels == Levels::kTable ? look_up(layout.table.data(), code)
                                                               : hn::ConvertTo(kF32, code);
          store_first(layout.levels == Levels::kOffset ? hn::Add(hn::Mul(scale, level), shift)
                                                       : hn::Mul(scale, hn::Sub(level, shift)),
                      values + first + lane, std::min<int64_t>(Block, length - first) - lane);
        }
      }
      values += length;
    }
  }
}

inline void decode_rows(const Panels& weight, std::span<const int64_t> rows, float* values) {
  const PanelLayout& layout = weight.layout;
  if ((layout.order != Order::kDense && !layout.is_by_row()) || layout.levels == Levels::kTrellis) {
    for (size_t i = 0; i < rows.size(); ++i)
      dequantize_row(weight, rows[i], values + i * layout.columns);
  } else if (layout.has_codes()) {
    with_code_type(layout, [&]<int Bits, int Block>()
                               HWY_ATTR { decode_code_rows<Bits, Block>(weight, rows, values); });
  } else {
    with_float_type(layout.cell, [&]<typename Stored>()
                                     HWY_ATTR { decode_float_rows<Stored>(weight, rows, values); });
  }
}

/// Moves `count` items of `size` bytes from each row of a panel, to lie as [item][32 rows].
inline void transpose_items(const std::byte* from, int64_t row_bytes, int64_t count, int64_t size,
                            std::byte* to) {
  if (size == 4) {
    return transpose(reinterpret_cast<const float*>(from), row_bytes / 4, kPanelRows, count,
                     reinterpret_cast<float*>(to), kPanelRows);
  }
  for (int64_t item = 0; item < count; ++item) {
    HWY_UNROLL(8)
    for (int64_t row = 0; row < kPanelRows; ++row, to += 2)
      hwy::CopyBytes<2>(from + row * row_bytes + 2 * item, to);
  }
}

/// Reads the panels of a wide float weight in `Order::kByRow`, as a decoder does.
template <typename Stored>
struct FloatRows {
  explicit FloatRows(const Panels& weight)
      : data(weight.data), row_bytes(weight.layout.row_bytes()) {}

  void start(int64_t panel) { next = data + panel * kPanelRows * row_bytes; }
  const std::byte* cells() const { return next; }

  const std::byte* data;
  int64_t row_bytes;
  const std::byte* next = nullptr;
};

template <typename Stored>
HWY_NOINLINE void decode_into(FloatRows<Stored>& rows, int64_t blocks, PanelColumn* columns) {
  HWY_ALIGN float values[kPanelRows][kLineLanes];
  for (int64_t first = 0; first < blocks * kShortBlock;
       first += kLineLanes, rows.next += kLineLanes * sizeof(Stored)) {
    HWY_UNROLL(4) for (int64_t row = 0; row < kPanelRows; ++row) {
      const std::byte* const cells = rows.next + row * rows.row_bytes;
      prefetch_far(cells + kPanelRows * rows.row_bytes);
      HWY_UNROLL(4)
      for (int lane = 0; lane < kLineLanes; lane += kLanes)
        hn::Store(load_floats<Stored>(cells + lane * sizeof(Stored)), kF32, values[row] + lane);
    }
    transpose(values[0], kLineLanes, kPanelRows, kLineLanes, columns[first].data(), kPanelRows);
  }
}

/// Calls `multiply(panel, part)` with each panel of a weight in `Order::kByRow`, as a dense weight
/// of its own, and with its part of `out`.
template <typename Multiply>
HWY_NOINLINE void for_each_dense_panel(const Panels& weight, const Output& out,
                                       const Multiply& multiply) {
  alignas(kLineBytes) std::byte memory[kPanelRows * kMaxByRowBytes];
  const PanelLayout& layout = weight.layout;
  Panels dense = {layout, memory};
  dense.layout.order = Order::kDense;
  dense.layout.rows = kPanelRows;
  const int64_t row_bytes = layout.row_bytes();
  const int64_t cell_bytes = layout.cell_bytes();
  const int64_t size = layout.has_codes() ? 4 : layout.float_bytes();
  const int64_t scales = layout.has_codes() ? layout.groups() * (layout.has_shifts() ? 2 : 1) : 0;
  for (auto [panel, end] = panels_of(out); panel < end; ++panel) {
    const int64_t first = panel * kPanelRows;
    const std::byte* const rows = weight.data + first * row_bytes;
    transpose_items(rows, row_bytes, cell_bytes / size, size, memory);
    transpose_items(rows + cell_bytes, row_bytes, scales, layout.scale_size(),
                    memory + kPanelRows * cell_bytes);
    Output part =
        out.narrowed({std::max(first, out.rows.begin), std::min(first + kPanelRows, out.rows.end)});
    part.rows = {part.rows.begin - first, part.rows.end - first};
    multiply(dense, part);
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
