// Takes quads out of a block's words: plain codes, or the levels of trellis codes.
#if defined(TORCHSMASH_QUADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_QUADS_INL_H
#undef TORCHSMASH_QUADS_INL_H
#else
#define TORCHSMASH_QUADS_INL_H
#endif

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The lowest `Width` bits of quad `quad`, which must be known when compiling. `word(i)` gives the
/// streams' bytes.
template <int Bits, int Width, typename Word>
HWY_INLINE Bytes quad_in(const Word& word, int quad) {
  const int first = quad * Bits / 8;
  if constexpr (Width == 8) return word(first);
  const auto low_bits = [](int bits) HWY_ATTR { return hn::Set(kU8, (1U << bits) - 1); };
  const int room = 8 - quad * Bits % 8;
  Bytes codes = hn::BitCast(kU8, hn::ShiftRightSame(hn::BitCast(kI32, word(first)), 8 - room));
  if (room < Width) {
    const Ints rest = hn::ShiftLeftSame(hn::BitCast(kI32, word(first + 1)), room);
    codes = hn::BitwiseIfThenElse(low_bits(room), codes, hn::BitCast(kU8, rest));
  }
  return hn::And(codes, low_bits(Width));
}

/// Quad `quad` of the streams of bits that start at `words`.
template <int Bits>
HWY_INLINE Bytes load_quad(const std::byte* words, int quad) {
  return quad_in<Bits, Bits>([&](int i) HWY_ATTR { return load_bytes(words + i * kWordBytes); },
                             quad);
}

/// A word's bytes for the rows `Lag` above those from `lane` on. `above` is the same word in the
/// panel before.
template <int Lag>
HWY_INLINE Bytes rows_above(const std::byte* word, const std::byte* above, int lane) {
  const auto load = [](const std::byte* from) HWY_ATTR {
    return hn::LoadU(kI32, reinterpret_cast<const int32_t*>(from) - Lag);
  };
  Ints rows = load(word + 4 * lane);
  if (lane == 0) rows = hn::IfThenElse(hn::FirstN(kI32, Lag), load(above + kWordBytes), rows);
  return hn::BitCast(kU8, rows);
}

/// Turns trellis codes into their levels plus the layout's center, which are unsigned.
class TrellisDecoder {
 public:
  explicit TrellisDecoder(const PanelLayout& layout) : panel_bytes_(layout.panel_bytes()) {
    if (layout.levels != Levels::kTrellis) return;
    for (int half = 0; half < 2; ++half) {
      for (int nibble = 0; nibble < 16; ++nibble) {
        const int code = layout.bits == 2 ? nibble >> (2 * half) & 3 : nibble;
        mixed_[half][nibble] = layout.trellis.mixed[code] + layout.center;
        previous_[half][nibble] = layout.trellis.previous[code];
      }
    }
  }

  /// The block above that at `cells`, which lies in `panel`.
  HWY_INLINE const std::byte* block_above(const std::byte* cells, int64_t panel) const {
    alignas(kLineBytes) static constexpr std::byte kZeros[6 * kWordBytes] = {};
    return panel % (kTrellisRows / kPanelRows) == 0 ? kZeros : cells - panel_bytes_;
  }

  /// The levels of a quad, in the rows from `lane` on. Both must be known when compiling.
  template <int Bits>
  HWY_INLINE Bytes levels(const std::byte* cells, const std::byte* above, int lane,
                          int quad) const {
    const auto previous = [&](int i) HWY_ATTR {
      return rows_above<1>(cells + i * kWordBytes, above + i * kWordBytes, lane);
    };
    const auto mixed = [&](int i) HWY_ATTR {
      const std::byte* const word = cells + i * kWordBytes;
      return hn::Xor(load_bytes(word + 4 * lane),
                     rows_above<trellis_lag(Bits)>(word, above + i * kWordBytes, lane));
    };
    // Two codes of 2 bits share the work of taking out their nibble, and have a table each.
    constexpr int kShared = Bits == 2 ? 2 : 1;
    const auto look_up = [&](const auto& tables, const auto& word) HWY_ATTR {
      return hn::TableLookupBytes(
          hn::LoadDup128(kU8, tables[quad % kShared]),
          quad_in<Bits * kShared, std::min(4, Bits * kShared)>(word, quad / kShared));
    };
    const Bytes sum = hn::Add(look_up(mixed_, mixed), look_up(previous_, previous));
    if constexpr (Bits < 5) return sum;
    const int sign = quad * Bits + 4;
    const auto is_kept =
        hn::Eq(hn::And(mixed(sign / 8), hn::Set(kU8, 1U << sign % 8)), hn::Zero(kU8));
    return hn::Xor(sum, hn::IfThenZeroElse(is_kept, hn::Set(kU8, 2 * trellis_center(5) - 1)));
  }

 private:
  alignas(16) uint8_t mixed_[2][16] = {};
  alignas(16) uint8_t previous_[2][16] = {};
  int64_t panel_bytes_;
};

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
