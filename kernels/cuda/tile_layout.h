// The layout of the fused kernels. A tile is what one warp multiplies in one step: 32 rows, and two
// or four slabs of 32 columns. Its words are the lanes' operands of `mma`, in the order of use. The
// low halves of a lane's words are one string of cells, and the high halves another.
//
//   tile       [16-byte piece][lane][4 words], and for 2:4 then [lane][slab] words of metadata
//   weight     [band of 32 rows][tile], and then [band][tile][group] blocks of scales
//   scales     f16 [row % 8][row / 8], and then the same of zero points or offsets, if any
//
// A group that spans several tiles is repeated for each, unless it is the whole row.
#pragma once

#include <cstdint>

namespace torchsmash::kernels::cuda {

enum class Type { kF16, kBf16, kF32 };
enum class Format { kInt4, kInt5, kInt8, kSparseInt4, kSparseHalf };
enum class Zero { kFixed, kPoints, kOffsets };

inline constexpr int kLanes = 32;
inline constexpr int kWarps = 8;  ///< Of a block.
inline constexpr int kBandRows = 32;
inline constexpr int kSlabColumns = 32;
inline constexpr int kScaleBytes = 2 * kBandRows;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int size_of(Type type) { return type == Type::kF32 ? 4 : 2; }

struct TileShape {
  constexpr explicit TileShape(Format format)
      : is_sparse(format == Format::kSparseInt4 || format == Format::kSparseHalf),
        bits(format == Format::kSparseHalf ? 16
             : format == Format::kInt8     ? 8
             : format == Format::kInt5     ? 5
                                           : 4),
        slabs(bits < 8 ? 4 : 2),
        columns(slabs * kSlabColumns),
        depth(is_sparse ? 1 : 2),
        words(slabs * depth * bits / 2),
        value_bytes(4 * kLanes * words),
        bytes(value_bytes + (is_sparse ? 4 * kLanes * slabs : 0)) {}

  bool is_sparse;
  int bits;  ///< Of a cell.
  int slabs;
  int columns;
  int depth;  ///< The `mma` operands that cover 16 rows of a slab.
  int words;  ///< Of a lane's values.
  int value_bytes;
  int bytes;
};

struct TileLayout {
  int rows = 0;
  int columns = 0;
  Format format = Format::kInt4;
  Type value_type = Type::kF16;  ///< For `kSparseHalf`.
  int groups_in_tile = 0;        ///< For codes: 1, 2 or 4.
  bool is_per_row = false;
  Zero zero = Zero::kFixed;
  int fixed_zero = 0;

  constexpr TileShape shape() const { return TileShape(format); }
  constexpr int bands() const { return ceil_div(rows, kBandRows); }
  constexpr int tiles_across() const { return ceil_div(columns, shape().columns); }
  constexpr int groups() const { return is_per_row ? 1 : tiles_across() * groups_in_tile; }
  constexpr int group_bytes() const { return zero == Zero::kFixed ? kScaleBytes : 2 * kScaleBytes; }
  constexpr int scale_bytes() const { return groups_in_tile * group_bytes(); }

  constexpr int64_t tile_at(int band, int tile) const {
    return (int64_t{band} * tiles_across() + tile) * shape().bytes;
  }
  constexpr int64_t scales_at(int band, int tile) const {
    return tile_at(bands(), 0) +
           (int64_t{band} * groups() + (is_per_row ? 0 : tile * groups_in_tile)) * group_bytes();
  }
  constexpr int64_t bytes() const { return scales_at(bands(), 0); }

  /// The first byte of a slab's group among its tile's scales.
  constexpr int group_at(int slab) const {
    return slab * groups_in_tile / shape().slabs * group_bytes();
  }
};

/// The byte of a tile at which a lane's word of values starts.
constexpr int word_at(int lane, int word) {
  return 16 * (word / 4 * kLanes + lane) + 4 * (word % 4);
}

/// The byte of a row's scale in its group's block.
constexpr int scale_at(int row) { return 8 * (row % 8) + 2 * (row % kBandRows / 8); }

/// A zero point of 4 bits is stored in two nibbles, as codes are taken from either.
constexpr int stored_point(int point, int bits) { return bits == 4 ? 0x11 * point : point; }

}  // namespace torchsmash::kernels::cuda
