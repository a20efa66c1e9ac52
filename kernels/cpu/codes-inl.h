// Reads the codes of every layout, and spreads a stretch of a panel out to a byte each.
#if defined(TORCHSMASH_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_CODES_INL_H
#undef TORCHSMASH_CODES_INL_H
#else
#define TORCHSMASH_CODES_INL_H
#endif

#include "kernels/cpu/dot-inl.h"
#include "kernels/cpu/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The same value in the four bytes of each lane.
HWY_INLINE Bytes repeat_byte(Bytes quads, int byte) {
  const Bytes lane_starts = hn::And(hn::Iota(kU8, 0), hn::Set(kU8, 12));
  return hn::TableLookupBytes(quads, hn::Add(lane_starts, hn::Set(kU8, byte)));
}

HWY_INLINE Floats look_up(const float* table, Ints codes) {
#if HWY_MAX_BYTES >= 64
  return hn::TableLookupLanes(hn::LoadU(kF32, table), hn::IndicesFromVec(kF32, codes));
#elif HWY_MAX_BYTES == 32
  return hn::TwoTablesLookupLanes(kF32, hn::LoadU(kF32, table), hn::LoadU(kF32, table + 8),
                                  hn::IndicesFromVec(kF32, codes));
#else
  return hn::GatherIndex(kF32, table, codes);
#endif
}

/// What the int8 kernels look a table's codes up in.
inline Bytes table_bytes(const PanelLayout& layout) {
  alignas(16) uint8_t levels[16] = {};
  if (layout.levels == Levels::kTable) {
    std::ranges::transform(layout.table, levels,
                           [](float level) { return static_cast<uint8_t>(level + kTableCenter); });
  }
  return hn::LoadDup128(kU8, levels);
}

/// Calls `visit.operator()<Bits, Block>()` with those of a layout.
template <typename Visit>
void with_code_type(const PanelLayout& layout, const Visit& visit) {
  if (layout.block() == kShortBlock) {
    if (layout.bits == 4) return visit.template operator()<4, kShortBlock>();
    return visit.template operator()<8, kShortBlock>();
  }
  with_count<7>(layout.bits - 1,
                [&]<int Count>() HWY_ATTR { visit.template operator()<Count + 1, kLongBlock>(); });
}

/// A stretch of a panel, in the one form that the kernels for many inputs read. It fits the L1
/// cache.
struct CodeTile {
  static constexpr int64_t kBlocks = 16;

  alignas(kLineBytes) std::byte quads[kBlocks * kLongBlock / 4][kWordBytes];
  PanelColumn scales[kBlocks];
  PanelColumn offsets[kBlocks];  ///< Only if the layout has shifts.
};

/// Fills tiles with the stretches of a panel, one after the other.
class TileReader {
 public:
  explicit TileReader(const Panels& weight)
      : weight_(weight),
        groups_(weight),
        trellis_(weight.layout),
        panel_bytes_(weight.layout.panel_bytes()),
        step_(weight.layout.is_by_column() ? weight.layout.block() * weight.layout.column_bytes()
                                           : weight.layout.block_bytes()) {
    const Order order = weight.layout.order;
    with_code_type(weight.layout, [&]<int Bits, int Block>() HWY_ATTR {
      read_ = &TileReader::read_as<Bits, Block, Order::kDense>;
      if constexpr (Bits <= 5 && Block == kLongBlock) {
        if (weight.layout.levels == Levels::kTrellis) read_ = &TileReader::read_trellis<Bits>;
      }
      if constexpr (Bits % 4 == 0) {
        if (order == Order::kByColumn) read_ = &TileReader::read_as<Bits, Block, Order::kByColumn>;
        if constexpr (Block == kLongBlock) {
          if (order == Order::kTwoOfFour)
            read_ = &TileReader::read_as<Bits, Block, Order::kTwoOfFour>;
        }
      }
    });
  }

  void start(int64_t panel) {
    panel_ = panel;
    groups_.start(panel);
    const int64_t bit = panel * kPanelRows / kLineLanes * weight_.layout.bits;
    cells_ = weight_.data + weight_.layout.lead_bytes() +
             (weight_.layout.is_by_column() ? bit / 32 * kLineBytes : panel * panel_bytes_);
    first_bit_ = static_cast<int>(bit % 32);
  }

  void read(int64_t blocks, CodeTile& tile) { (this->*read_)(blocks, tile); }

  /// Where the next stretch starts.
  const std::byte* cells() const { return cells_; }

 private:
  template <int Bits, int Block, Order Kind>
  void read_as(int64_t blocks, CodeTile& tile) {
    GroupReader groups = groups_;
    const std::byte* cells = cells_;
    const int64_t step = step_;
    for (int64_t block = 0; block < blocks; ++block, cells += step, groups.next_block()) {
      groups.prefetch(0, CodeTile::kBlocks);
      HWY_UNROLL(2) for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        hn::Store(groups.scale(lane), kF32, tile.scales[block].data() + lane);
        if (groups.has_shifts())
          hn::Store(groups.offset(lane), kF32, tile.offsets[block].data() + lane);
        HWY_UNROLL(8) for (int quad = 0; quad < Block / 4; ++quad) {
          Bytes codes;
          if constexpr (Kind == Order::kDense) {
            codes = load_quad<Bits>(cells + 4 * lane, quad);
          } else if constexpr (Kind == Order::kTwoOfFour) {
            codes = quad_of_pair<Bits>(cells + 4 * lane, quad, groups.code_of_zero(lane));
          } else {
            codes = quad_of_columns<Bits>(cells + quad * 4 * (step / Block), step / Block, lane);
          }
          hn::Store(codes, kU8,
                    reinterpret_cast<uint8_t*>(tile.quads[block * Block / 4 + quad]) + 4 * lane);
        }
      }
    }
    groups_ = groups;
    cells_ = cells;
  }

  template <int Bits>
  HWY_FLATTEN void read_trellis(int64_t blocks, CodeTile& HWY_RESTRICT tile) {
    GroupReader groups = groups_;
    const std::byte* cells = cells_;
    for (int64_t block = 0; block < blocks; ++block, cells += step_, groups.next_block()) {
      groups.prefetch(0, CodeTile::kBlocks);
      const std::byte* const above = trellis_.block_above(cells, panel_);
      HWY_UNROLL(8) for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        hn::Store(groups.scale(lane), kF32, tile.scales[block].data() + lane);
        Bytes levels[kLongBlock / 4];
        HWY_UNROLL(8)
        for (int quad = 0; quad < kLongBlock / 4; ++quad)
          levels[quad] = trellis_.levels<Bits>(cells, above, lane, quad);
        HWY_UNROLL(8) for (int quad = 0; quad < kLongBlock / 4; ++quad) {
          std::byte* const word = tile.quads[block * kLongBlock / 4 + quad];
          hn::Store(levels[quad], kU8, reinterpret_cast<uint8_t*>(word) + 4 * lane);
        }
      }
    }
    groups_ = groups;
    cells_ = cells;
  }

  template <int Bits>
  HWY_INLINE static Bytes quad_of_pair(const std::byte* words, int run, Ints zero) {
    const Bytes own_places = hn::And(hn::Iota(kU8, 0), hn::Set(kU8, 3));
    Bytes codes = repeat_byte(hn::BitCast(kU8, zero), 0);
    HWY_UNROLL(2) for (int which = 0; which < 2; ++which) {
      const int quad = run / 4 * 2 + which;
      const Bytes place = repeat_byte(load_quad<2>(words + Bits / 2 * kWordBytes, quad), run % 4);
      codes = hn::IfThenElse(hn::Eq(place, own_places),
                             repeat_byte(load_quad<Bits>(words, quad), run % 4), codes);
    }
    return codes;
  }

  template <int Bits>
  HWY_INLINE Bytes quad_of_columns(const std::byte* line, int64_t column_bytes, int lane) const {
    const int bit = first_bit_ + lane / static_cast<int>(kLineLanes) * Bits;
    const Bytes lanes = hn::ShiftRight<2>(hn::And(hn::Iota(kU8, 0), hn::Set(kU8, 12)));
    const Bytes own_byte = hn::Add(lanes, hn::Set(kU8, bit / 8 * 4));
    Bytes codes = hn::Zero(kU8);
    HWY_UNROLL(4) for (int column = 0; column < 4; ++column, line += column_bytes) {
      prefetch_far(line + kLineBytes);
      const Bytes fields = hn::TableLookupBytes(load_bytes(line + lane % kLineLanes * 4), own_byte);
      codes =
          hn::OrAnd(codes, fields,
                    hn::BitCast(kU8, hn::Set(kI32, static_cast<int32_t>(0xFFU << (8 * column)))));
    }
    if constexpr (Bits == 8) return codes;
    return lane < kLineLanes ? hn::And(codes, hn::Set(kU8, 15)) : hn::ShiftRight<4>(codes);
  }

  const Panels& weight_;
  GroupReader groups_;
  TrellisDecoder trellis_;
  int64_t panel_ = 0;
  int64_t panel_bytes_;
  int64_t step_;  ///< From one block's cells to the next one's.
  void (TileReader::*read_)(int64_t, CodeTile&) = nullptr;
  const std::byte* cells_ = nullptr;
  int first_bit_ = 0;  ///< For `Order::kByColumn`: of the panel's first field in a lane.
};

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
