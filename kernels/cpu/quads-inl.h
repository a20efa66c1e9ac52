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

/// Quad `quad`, which must be known when compiling, of the streams of bits that start at `words`.
template <int Bits>
HWY_INLINE Bytes load_quad(const std::byte* words, int quad) {
  const std::byte* const word = words + quad * Bits / 8 * kWordBytes;
  if constexpr (Bits == 8) return load_bytes(word);
  const auto low_bits = [](int bits) HWY_ATTR { return hn::Set(kU8, (1U << bits) - 1); };
  const int room = 8 - quad * Bits % 8;
  Bytes codes = hn::BitCast(kU8, hn::ShiftRightSame(hn::BitCast(kI32, load_bytes(word)), 8 - room));
  if (room < Bits) {
    const Ints rest = hn::ShiftLeftSame(hn::BitCast(kI32, load_bytes(word + kWordBytes)), room);
    codes = hn::BitwiseIfThenElse(low_bits(room), codes, hn::BitCast(kU8, rest));
  }
  return hn::And(codes, low_bits(Bits));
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
    for (int table = 0; table < kTables; ++table) {
      for (int index = 0; index < 16; ++index) {
        const int code = code_at(layout.bits, table, index);
        mixed_[table][index] = layout.trellis.mixed[code] + layout.center;
        previous_[table][index] = layout.trellis.previous[code];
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
    const int table = Bits == 2 ? quad % 2 : Bits == 3 ? std::max(0, quad - 5) : 0;
    const auto look_up = [&](const auto& tables, const auto& word) HWY_ATTR {
      return hn::TableLookupBytes(hn::LoadDup128(kU8, tables[table]), index_of<Bits>(word, quad));
    };
    const Bytes sum = hn::Add(look_up(mixed_, mixed), look_up(previous_, previous));
    if constexpr (Bits < 5) return sum;
    const Ints signs = hn::ShiftLeftSame(hn::BitCast(kI32, mixed(4)), 7 - quad);
    const Bytes mirrored = hn::Xor(sum, hn::Set(kU8, 2 * trellis_center(5) - 1));
    return hn::BitCast(kU8,
                       hn::IfNegativeThenElse(hn::BitCast(kI8, signs), hn::BitCast(kI8, mirrored),
                                              hn::BitCast(kI8, sum)));
  }

 private:
  static constexpr int kTables = 3;

  /// Takes a quad's indices out of the words that trellis_words.h describes. Two codes of 2 bits
  /// share their nibble, and the last two of 3 bits share their lowest bits. That saves work, and
  /// each of them has a table that ignores the other.
  template <int Bits, typename Word>
  HWY_INLINE static Bytes index_of(const Word& word, int quad) {
    const auto field = [&](int i, int shift, uint8_t mask) HWY_ATTR {
      const Ints moved = hn::ShiftRightSame(hn::BitCast(kI32, word(i)), shift);
      return hn::And(hn::BitCast(kU8, moved), hn::Set(kU8, mask));
    };
    if constexpr (Bits == 3) {
      if (quad >= 6) return hn::Or(field(quad - 6, 4, 12), field(2, 0, 3));
      return field(quad / 2, quad / 4 * 2 + quad % 2 * 3, 7);
    }
    const int nibble = Bits == 2 ? quad / 2 : quad;
    return field(nibble / 2, nibble % 2 * 4, 15);
  }

  static constexpr int code_at(int bits, int table, int index) {
    if (bits == 2) return index >> (2 * table) & 3;
    return bits == 3 && table > 0 ? index >> 2 << 1 | (index >> (table - 1) & 1) : index;
  }

  alignas(16) uint8_t mixed_[kTables][16] = {};
  alignas(16) uint8_t previous_[kTables][16] = {};
  int64_t panel_bytes_;
};

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
