// The layout that the CPU kernels read. It is rebuilt at load time and never stored.
//
// A panel is 32 consecutive rows of a weight matrix. Rows run along the vector lanes, so a product
// needs no horizontal sums: activations are broadcast, and each lane adds up one output. The
// layout is the same for every instruction set; narrower vectors take a panel in several parts.
//
// Within a panel, codes come in blocks of 32 or 8 columns, made of words of [32 rows][4 bytes].
// Byte i of a row, through the block's words, is one stream of bits: the codes of the columns i,
// 4 + i, 8 + i and so on, from the lowest bit. So shifts and masks give a "quad": the codes of four
// neighbouring columns in each 32-bit lane. Floats are [column][32 rows]. Scales and shifts lie
// apart, as [panel][group][32 rows], which keeps the cells aligned. `Order` lists the variants,
// and trellis_words.h gives the words of a trellis.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/trellis.h"

namespace torchsmash::kernels {

inline constexpr int64_t kPanelRows = 32;
inline constexpr int64_t kWordBytes = 4 * kPanelRows;
inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kLineLanes = kLineBytes / 4;
inline constexpr int kLongBlock = 32;
inline constexpr int kShortBlock = 8;

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

enum class Cell { kCode, kFloat16, kBFloat16, kFloat32 };

enum class Order {
  kDense,

  /// With a 32-bit word for each [panel][column], whose bits are the rows that are kept. Codes stay
  /// where they are. Floats are squeezed: only the kept ones are held, column after column, and an
  /// index says where each panel starts.
  kMasked,

  /// Long blocks that hold two cells of each run of four; the others are zero. Codes have 4 or 8
  /// bits, and byte i streams two of run i and two of run 4 + i. Floats are [16][32 rows]. A last
  /// word has their places, in two bits each and in the same order.
  kTwoOfFour,

  /// Each column lies in one piece, so that a product can leave it unread. Codes have 4 or 8 bits.
  /// Row r of a line is field r / 16 of lane r % 16, where a lane has 32 bits, and the bytes of
  /// four lanes are interleaved. Scales and shifts are [group][rows].
  kByColumn,

  /// Each row lies in one piece, so that a lookup reads few lines: its words or floats, its scales,
  /// and its shifts. A product first makes dense panels of them. Only floats can have more than
  /// `kMaxByRowBytes`, and then their columns must be a multiple of `kLineLanes`.
  kByRow,
};

inline constexpr int64_t kMaxByRowBytes = 512;

/// How a code becomes a value.
enum class Levels {
  kCentered,   ///< scale * (code - center)
  kZeroPoint,  ///< scale * (code - shift)
  kOffset,     ///< scale * code + shift
  kTable,      ///< scale * table[code]; 4 bits only
  kTrellis,    ///< scale * the level that trellis.h defines; 2 to 5 bits in `Order::kDense` only
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

struct PanelLayout {
  Cell cell = Cell::kCode;
  int bits = 4;  ///< Of a code: 2 to 8 in long blocks, 4 or 8 in short ones.
  Order order = Order::kDense;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t group_size = 0;  ///< From 1 to `columns`; equal to it for floats.
  Levels levels = Levels::kCentered;
  bool float32_scales = false;  ///< Scales and shifts are f16 otherwise.
  int center = 0;
  std::array<float, 16> table = {};
  int64_t kept = 0;      ///< If squeezed, at least the number of kept cells.
  Trellis trellis = {};  ///< With it, `center` is `trellis_center(bits)`.

  constexpr bool has_codes() const { return cell == Cell::kCode; }
  constexpr bool is_masked() const { return order == Order::kMasked; }
  constexpr bool is_squeezed() const { return is_masked() && !has_codes(); }
  constexpr bool is_by_column() const { return order == Order::kByColumn; }
  constexpr bool is_by_row() const { return order == Order::kByRow; }
  constexpr int64_t float_bytes() const { return cell == Cell::kFloat32 ? 4 : 2; }
  constexpr int64_t cell_bits() const { return has_codes() ? bits : 8 * float_bytes(); }
  constexpr bool has_shifts() const {
    return levels == Levels::kZeroPoint || levels == Levels::kOffset;
  }
  /// The width of the unsigned levels that the int8 kernels multiply.
  constexpr int level_bits() const {
    if (levels == Levels::kTrellis) return bits == 5 ? 7 : 6;
    return levels == Levels::kTable ? 8 : bits;
  }
  constexpr int64_t panels() const { return divide_up(rows, kPanelRows); }
  constexpr int64_t padded_rows() const {
    return round_up(rows, is_by_column() ? 2 * kLineBytes : kPanelRows);
  }
  constexpr int64_t groups() const { return divide_up(columns, group_size); }

  /// Columns that share an activation scale. Each group is padded to whole blocks, so the long
  /// block, which is faster, is used only where it adds at most a quarter.
  constexpr int block() const {
    if (levels == Levels::kTrellis) return kLongBlock;
    const bool fits = 4 * round_up(group_size, kLongBlock) <= 5 * group_size;
    return fits && (has_codes() || order == Order::kTwoOfFour) ? kLongBlock : kShortBlock;
  }
  constexpr int64_t padded_group() const { return round_up(group_size, block()); }
  constexpr int64_t group_length(int64_t group) const {
    return std::min(group_size, columns - group * group_size);
  }
  constexpr int64_t padded_columns() const {
    return (groups() - 1) * padded_group() + round_up(group_length(groups() - 1), block());
  }
  constexpr int64_t blocks() const { return padded_columns() / block(); }

  /// Of one panel.
  constexpr int64_t block_bytes() const {
    if (order == Order::kTwoOfFour) return (cell_bits() / 2 + 1) * kWordBytes;
    return kPanelRows * block() * cell_bits() / 8;
  }
  constexpr int64_t panel_bytes() const { return blocks() * block_bytes(); }

  /// For `Order::kByColumn`. An odd number of lines spreads the columns over the sets of a cache.
  constexpr int64_t column_bytes() const { return (padded_rows() * cell_bits() / 8) | kLineBytes; }

  /// For `Order::kByRow`.
  constexpr int64_t row_bytes() const {
    return round_up(panel_bytes() / kPanelRows + groups() * scale_size() * (has_shifts() ? 2 : 1),
                    4);
  }

  /// Room before the first cell, since a trellis's load of the rows above it starts there.
  constexpr int64_t lead_bytes() const { return levels == Levels::kTrellis ? kLineBytes : 0; }

  /// Where the scales start, and from there to the shifts.
  constexpr int64_t cell_bytes() const {
    if (is_by_row()) return panel_bytes() / kPanelRows;
    if (is_by_column()) return padded_columns() * column_bytes();
    // A vector that starts at the last squeezed cell must still lie within the memory.
    return is_squeezed() ? round_up(kept * float_bytes(), kLineBytes) + kLineBytes
                         : lead_bytes() + panels() * panel_bytes();
  }
  constexpr int64_t scale_bytes() const {
    return (is_by_row() ? 1 : padded_rows()) * groups() * scale_size();
  }
  constexpr int64_t scale_size() const { return !has_codes() ? 0 : float32_scales ? 4 : 2; }
  constexpr int64_t mask_offset() const {
    return is_by_row() ? padded_rows() * row_bytes()
                       : cell_bytes() + scale_bytes() * (has_shifts() ? 2 : 1);
  }
  constexpr int64_t index_offset() const {
    return mask_offset() + (is_masked() ? panels() * padded_columns() * 4 : 0);
  }
  constexpr int64_t total_bytes() const {
    return index_offset() + (is_squeezed() ? panels() * 8 : 0);
  }

  /// Of a row's first scale, and from there to that of its next group.
  constexpr int64_t scale_index(int64_t row) const {
    if (is_by_row()) return row * row_bytes() / (float32_scales ? 4 : 2);
    return is_by_column() ? row : row / kPanelRows * groups() * kPanelRows + row % kPanelRows;
  }
  constexpr int64_t scale_stride() const {
    return is_by_row() ? 1 : is_by_column() ? padded_rows() : kPanelRows;
  }
};

static_assert(PanelLayout{.rows = 8, .columns = 576, .group_size = 128}.padded_columns() == 576);
static_assert(PanelLayout{.rows = 8, .columns = 20, .group_size = 7}.padded_columns() == 24);
static_assert(PanelLayout{.rows = 64, .columns = 64, .group_size = 32}.total_bytes() == 2304);

/// A packed matrix: `layout.total_bytes()` bytes of cells, scales, shifts, masks and the index.
struct Panels {
  PanelLayout layout;
  std::byte* data = nullptr;  ///< Aligned to 64 bytes, and zeroed before packing.

  std::byte* scales() const { return data + layout.cell_bytes(); }
  std::byte* shifts() const { return scales() + layout.scale_bytes(); }
  uint32_t* masks(int64_t panel) const {
    return reinterpret_cast<uint32_t*>(data + layout.mask_offset()) +
           panel * layout.padded_columns();
  }
  int64_t* index() const { return reinterpret_cast<int64_t*>(data + layout.index_offset()); }
};

/// Stores which of a row's cells are kept, given as bytes of 0 or 1. Threads may pack other panels.
void pack_mask(const Panels& panels, int64_t row, const uint8_t* kept);

/// The inverse of `pack_mask`.
void unpack_mask(const Panels& panels, int64_t row, uint8_t* kept);

/// A squeezed matrix needs this after all its masks, and before its rows.
void build_index(const Panels& panels);

/// Stores one row: `columns` codes of a byte each, or floats. Its shifts must be stored already.
/// Threads may pack other panels.
void pack_row(const Panels& panels, int64_t row, const void* cells);

/// The inverse of `pack_row`.
void unpack_row(const Panels& panels, int64_t row, void* cells);

/// Stores a row's scales, or its shifts, at `panels.scales()` or `panels.shifts()`. The values must
/// be exact in the layout's scale type.
void pack_groups(const PanelLayout& layout, int64_t row, const float* values, std::byte* array);

/// The inverse of `pack_groups`.
void unpack_groups(const PanelLayout& layout, int64_t row, const std::byte* array, float* values);

/// Writes the `columns` values of one row.
void dequantize_row(const Panels& panels, int64_t row, float* values);

}  // namespace torchsmash::kernels
