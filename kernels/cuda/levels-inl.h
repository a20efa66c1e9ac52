// Turns a lane's words of a tile into operands of `mma`, in registers.
//
// A code that is put into the low bits of 1024 in f16, or of 128 in bf16, adds to that number
// exactly. The zero is taken off before the scale is applied, which loses nothing. For bf16, the
// f16 scale and offset are rounded too.
#pragma once

#include "kernels/cuda/floats-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

inline constexpr uint32_t kBoth = 0x10001;  ///< Times a half, it makes a pair.
inline constexpr uint32_t kSigns = kBoth * 0x8000;

template <Type kType>
inline constexpr uint32_t kOnes = kBoth * (kType == Type::kF16 ? 0x3C00 : 0x3F80);

template <Type kFrom, Type kTo>
TORCHSMASH_DEVICE uint32_t convert_pair(uint32_t pair) {
  if constexpr (kFrom == kTo) return pair;
  return ptx::make_pair<kTo>(ptx::widen<kFrom>(pair), ptx::widen<kFrom>(ptx::repeat_half(pair, 1)));
}

/// What a lane holds of a tile. Pair `i` is register `i % 4` of operand `i / 4`.
template <Format kFormat>
struct LaneWords {
  static constexpr int kBits = TileShape(kFormat).bits;
  static constexpr int kSlabs = TileShape(kFormat).slabs;
  static constexpr int kPieces = TileShape(kFormat).words / 4;
  static constexpr int kDepth = TileShape(kFormat).depth;
  static constexpr int kSlabPairs = 8 * kDepth;

  /// Which of the lane's four rows a pair belongs to.
  static constexpr int row_of(int pair) { return pair % kSlabPairs / (4 * kDepth) * 2 + pair % 2; }

  /// `load(into, offset)` reads from that byte of the tile.
  template <typename Load>
  TORCHSMASH_DEVICE LaneWords(int lane, const Load& load) {
    TORCHSMASH_UNROLL
    for (int i = 0; i < kPieces; ++i) load(pieces[i], word_at(lane, 4 * i));
    if constexpr (TileShape(kFormat).is_sparse)
      load(places, TileShape(kFormat).value_bytes + 4 * kSlabs * lane);
  }

  /// A pair's cells, from bit `at` of each half. The other bits may hold anything.
  TORCHSMASH_DEVICE uint32_t cells(int pair, int at) const {
    const int word = pair * kBits / 16;
    const int bit = pair * kBits % 16;
    const uint32_t first = pieces[word / 4][word % 4] >> (bit - at);
    if (bit + kBits <= 16) return first;
    const uint32_t own = kBoth * (0xFFFFU >> bit);
    return (first & own) | (pieces[(word + 1) / 4][(word + 1) % 4] << (16 - bit) & ~own);
  }

  std::array<Words<4>, kPieces> pieces;
  Words<kSlabs> places = {};
};

/// Takes zero points off the codes of a lane's four rows.
template <Type kType, int kBits>
class Levels {
 public:
  /// In f16, odd rows take the second nibble where it lies, into 64. That saves a shift.
  static constexpr int bit_of(int row) {
    return kType == Type::kF16 && kBits == 4 ? row % 2 * 4 : 0;
  }

  /// For the rows `2 * i` and `2 * i + 1`. Only the bits in `mask` count.
  TORCHSMASH_DEVICE void set_points(int i, uint32_t points, uint32_t mask = ~0U) {
    if constexpr (kIsInTwoParts) {
      shifts_[i] = centred(points & mask) ^ kSigns;
    } else {
      shifts_[i] = ptx::and_xor(points, mask & (mask_of(0) | mask_of(1) << 16U),
                                kSigns | base_of(0) | base_of(1) << 16U);
    }
  }

  /// Exact, for codes at `bit_of(row)`.
  TORCHSMASH_DEVICE uint32_t of(uint32_t codes, int row) const {
    const uint32_t biased = kIsInTwoParts
                                ? centred(codes)
                                : ptx::and_xor(codes, kBoth * mask_of(row), kBoth * base_of(row));
    return ptx::fma_pair<kType>(biased, kOnes<kType>, ptx::repeat_half(shifts_[row / 2], row % 2));
  }

 private:
  static constexpr bool kIsInTwoParts = kType == Type::kBf16 && kBits == 8;  // It has room for 7.

  static constexpr uint32_t mask_of(int row) { return ((1U << kBits) - 1) << bit_of(row); }
  static constexpr uint32_t base_of(int row) {
    return kType == Type::kF16 ? 0x6400 - 0x400 * bit_of(row) : 0x4300;
  }

  /// The code less 128: its low bits in 128, plus -128 or -256 as its top bit says.
  static TORCHSMASH_DEVICE uint32_t centred(uint32_t codes) {
    return ptx::fma_pair<kType>(ptx::and_xor(codes, kBoth * 0x7F, kBoth * 0x4300), kOnes<kType>,
                                ptx::and_xor(codes, kBoth * 0x80, kBoth * 0xC380));
  }

  Words<2> shifts_ = {};
};

/// The operands of one slab: `kDepth` for the band's upper 16 rows, and as many for its lower.
template <Format kFormat>
using Operands = std::array<Words<4>, 2 * LaneWords<kFormat>::kDepth>;

/// Decodes the slabs of tiles that are in shared memory. `kIsGeneral` is for codes with zero points
/// or offsets, and for floats of the other type.
template <Format kFormat, Type kType, bool kIsGeneral>
class SlabDecoder {
  using Lane = LaneWords<kFormat>;

 public:
  TORCHSMASH_DEVICE SlabDecoder(const TileLayout& layout, int lane)
      : points_mask_(layout.zero == Zero::kPoints ? ~0U : 0) {
    if constexpr (Lane::kBits <= 8) {
      for (int i = 0; i < 2; ++i)
        levels_.set_points(i, kBoth * stored_point(layout.fixed_zero, Lane::kBits));
      TORCHSMASH_UNROLL
      for (int slab = 0; slab < Lane::kSlabs; ++slab)
        groups_[slab] = TileShape(kFormat).bytes + layout.group_at(slab) + scale_at(lane / 4);
    }
  }

  /// `tile` is the place in shared memory of the tile, which its scales follow.
  TORCHSMASH_DEVICE Operands<kFormat> decode(const Lane& words, int tile, int slab) {
    if constexpr (Lane::kBits <= 8) {
      return decode_codes(words, tile + groups_[slab], slab);
    } else {
      constexpr Type kOther = kType == Type::kF16 ? Type::kBf16 : Type::kF16;
      Operands<kFormat> a = {words.pieces[2 * slab], words.pieces[2 * slab + 1]};
      if constexpr (kIsGeneral) {
        TORCHSMASH_UNROLL
        for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = convert_pair<kOther, kType>(a[i / 4][i % 4]);
      }
      return a;
    }
  }

 private:
  TORCHSMASH_DEVICE Operands<kFormat> decode_codes(const Lane& words, int group, int slab) {
    auto scales = ptx::load_shared<Words<2>>(group);
    Words<2> offsets = {};
    if constexpr (kIsGeneral) offsets = ptx::load_shared<Words<2>>(group + kScaleBytes);
    TORCHSMASH_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales[i] = convert_pair<Type::kF16, kType>(scales[i]);
      if constexpr (kIsGeneral) {
        levels_.set_points(i, offsets[i], points_mask_);
        offsets[i] = convert_pair<Type::kF16, kType>(offsets[i] & ~points_mask_);
      }
    }
    Operands<kFormat> a;
    TORCHSMASH_UNROLL
    for (int i = 0; i < Lane::kSlabPairs; ++i) {
      const int row = Lane::row_of(i);
      const uint32_t codes = words.cells(slab * Lane::kSlabPairs + i, levels_.bit_of(row));
      a[i / 4][i % 4] =
          ptx::fma_pair<kType>(levels_.of(codes, row), ptx::repeat_half(scales[row / 2], row % 2),
                               kIsGeneral ? ptx::repeat_half(offsets[row / 2], row % 2) : 0);
    }
    return a;
  }

  uint32_t points_mask_;
  Levels<kType, std::min(Lane::kBits, 8)> levels_;
  std::array<int, Lane::kSlabs> groups_ = {};
};

}  // namespace
}  // namespace torchsmash::kernels::cuda
