// Dequantizes a range of rows at the speed of memory, with a warp for each tile.
//
// An `mma` with a permutation matrix puts the exact levels in order, and fills the holes of 2:4.
// Each lane then has eight neighbouring weights of a row, which it scales in float32.
#pragma once

#include "kernels/cuda/levels-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// Eight columns of two rows: `[row][column / 4][column % 4]`.
using Runs = std::array<std::array<Quad, 2>, 2>;

/// For the upper or the lower 16 rows of a slab.
template <Format kFormat, Type kType>
TORCHSMASH_DEVICE Runs in_order(const Operands<kFormat>& a, int half, uint32_t places, int lane) {
  Runs runs;
  TORCHSMASH_UNROLL
  for (int j = 0; j < 4; ++j) {  // Column n of B picks the slab's column 8 (n / 2) + 2 j + n % 2.
    Words<4> b;
    TORCHSMASH_UNROLL
    for (int r = 0; r < 4; ++r)
      b[r] = (lane & ~4) == 8 * r + j ? (kOnes<kType> & 0xFFFFU) << 4 * (lane & 4) : 0;
    Sums d = {};
    if constexpr (TileShape(kFormat).is_sparse) {
      half == 0 ? ptx::mma_sparse<kType, 0>(d, a[0], b, places)
                : ptx::mma_sparse<kType, 1>(d, a[1], b, places);
    } else {
      ptx::mma<kType>(d, a[2 * half], b[0], b[1]);
      ptx::mma<kType>(d, a[2 * half + 1], b[2], b[3]);
    }
    TORCHSMASH_UNROLL
    for (int i = 0; i < 4; ++i) runs[i / 2][j / 2][j % 2 * 2 + i % 2] = d[i];
  }
  return runs;
}

TORCHSMASH_DEVICE void store_run(Floats out, int64_t index, const std::array<Quad, 2>& run) {
  if (out.type == Type::kF32) {
    ptx::store(address_of(out, index), run[0]);
    ptx::store(address_of(out, index + 4), run[1]);
    return;
  }
  Words<4> pairs;
  TORCHSMASH_UNROLL
  for (int i = 0; i < 4; ++i)
    pairs[i] = narrow(run[i / 2][i % 2 * 2], run[i / 2][i % 2 * 2 + 1], out.type);
  ptx::store(address_of(out, index), pairs);
}

/// The scales and offsets of a lane's four rows in one group, and its codes less their zero.
template <Format kFormat>
struct ExactSlab {
  using Lane = LaneWords<kFormat>;

  TORCHSMASH_DEVICE ExactSlab(const TileLayout& layout, const Lane& words, const std::byte* group,
                              int slab) {
    if constexpr (Lane::kBits > 8) {
      levels = {words.pieces[2 * slab], words.pieces[2 * slab + 1]};
    } else {
      scales = ptx::load<Words<2>>(group);
      Words<2> points = {};
      points[0] = points[1] = kBoth * stored_point(layout.fixed_zero, Lane::kBits);
      if (layout.zero == Zero::kPoints) points = ptx::load<Words<2>>(group + kScaleBytes);
      if (layout.zero == Zero::kOffsets) offsets = ptx::load<Words<2>>(group + kScaleBytes);
      Levels<Type::kF16, Lane::kBits> centre;
      for (int i = 0; i < 2; ++i) centre.set_points(i, points[i]);
      TORCHSMASH_UNROLL
      for (int i = 0; i < Lane::kSlabPairs; ++i) {
        const int row = Lane::row_of(i);
        levels[i / 4][i % 4] =
            centre.of(words.cells(slab * Lane::kSlabPairs + i, centre.bit_of(row)), row);
      }
    }
  }

  Operands<kFormat> levels;
  Words<2> scales = {{kOnes<Type::kF16>, kOnes<Type::kF16>}};
  Words<2> offsets = {};
};

/// `kType` is that of the levels. Rows of the output must be aligned to 16 bytes.
template <Format kFormat, Type kType, Type kOut>
TORCHSMASH_KERNEL_FOR(2)
void expand(TiledWeight weight, Lookup lookup) {
  constexpr TileShape kShape(kFormat);
  weight.layout.format = kFormat;  // For the compiler to know.
  lookup.out.type = kOut;
  const TileLayout& layout = weight.layout;
  const int lane = ptx::thread_x() % kLanes;
  const int index = ptx::block_x() * kWarps + ptx::warp_x();
  const int band = lookup.first / kBandRows + index / layout.tiles_across();
  const int tile = index % layout.tiles_across();
  if (band * kBandRows >= lookup.first + lookup.count) return;
  const LaneWords<kFormat> words(lane, [&]<typename T>(T& into, int offset) {
    into = ptx::load<T>(weight.data + layout.tile_at(band, tile) + offset);
  });
  const std::byte* const scales = weight.data + layout.scales_at(band, tile) + scale_at(lane / 4);
  TORCHSMASH_UNROLL
  for (int slab = 0; slab < kShape.slabs; ++slab) {
    const ExactSlab<kFormat> exact(layout, words, scales + layout.group_at(slab), slab);
    const int column = tile * kShape.columns + slab * kSlabColumns + 8 * (lane % 4);
    TORCHSMASH_UNROLL
    for (int half = 0; half < 2; ++half) {
      Runs runs = in_order<kFormat, kType>(exact.levels, half, words.places[slab], lane);
      Runs kept = {};  // Holes get no offset.
      if constexpr (kFormat == Format::kSparseInt4) {
        constexpr Words<4> kAll = {{kOnes<kType>, kOnes<kType>, kOnes<kType>, kOnes<kType>}};
        kept = in_order<kFormat, kType>({kAll, kAll}, half, words.places[slab], lane);
      }
      TORCHSMASH_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float scale = ptx::widen<Type::kF16>(ptx::repeat_half(exact.scales[half], i));
        const float offset = ptx::widen<Type::kF16>(ptx::repeat_half(exact.offsets[half], i));
        TORCHSMASH_UNROLL
        for (int j = 0; j < 8 && kShape.bits <= 8; ++j) {
          float& value = runs[i][j / 4][j % 4];
          value = value * scale + (kShape.is_sparse ? kept[i][j / 4][j % 4] * offset : offset);
        }
        const int row = band * kBandRows + 16 * half + 8 * i + lane / 4 - lookup.first;
        if (row >= 0 && row < lookup.count && column < layout.columns)
          store_run(lookup.out, int64_t{row} * layout.columns + column, runs[i]);
      }
    }
  }
}

inline bool can_expand(const TileLayout& layout, const Lookup& lookup) {
  return lookup.indices == nullptr && layout.columns % 8 == 0 &&
         reinterpret_cast<uintptr_t>(lookup.out.data) % 16 == 0;
}

template <Format kFormat, Type kType>
auto expand_to(Type out) -> void (*)(TiledWeight, Lookup) {
  if (out == Type::kF32) return expand<kFormat, kType, Type::kF32>;
  return out == Type::kF16 ? expand<kFormat, kType, Type::kF16>
                           : expand<kFormat, kType, Type::kBf16>;
}

template <Format kFormat>
void launch_expand(const Target& target, const TiledWeight& weight, const Lookup& lookup) {
  constexpr Type kOther = kFormat == Format::kSparseHalf ? Type::kBf16 : Type::kF16;
  const int bands = ceil_div(lookup.first + lookup.count, kBandRows) - lookup.first / kBandRows;
  ptx::launch(target, {.blocks = ceil_div(bands * weight.layout.tiles_across(), kWarps)},
              weight.layout.value_type == Type::kF16
                  ? expand_to<kFormat, Type::kF16>(lookup.out.type)
                  : expand_to<kFormat, kOther>(lookup.out.type),
              weight, lookup);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
