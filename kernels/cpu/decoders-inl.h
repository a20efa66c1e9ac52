// Decoders turn a panel into floats, a stretch of blocks at a time. Each has `start(panel)` and
// `decode(blocks, take)`, which calls `take(step, column, v, values)` for each vector of each
// column. `step` is the first of 8 columns in the stretch; the other two are known when compiling.
// For one input, `kCopies` of it read a panel each.
#if defined(TORCHSMASH_DECODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_DECODERS_INL_H
#undef TORCHSMASH_DECODERS_INL_H
#else
#define TORCHSMASH_DECODERS_INL_H
#endif

#include "kernels/cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The lanes that are kept among the rows from `lane` on.
HWY_INLINE hn::Mask<decltype(kF32)> kept_lanes(uint32_t mask, int lane) {
  const uint64_t bits = mask >> lane;
  return hn::LoadMaskBits(kF32, reinterpret_cast<const uint8_t*>(&bits));
}

#if HWY_MAX_BYTES >= 64

HWY_INLINE Floats expand(Floats cells, uint32_t mask, int lane) {
  return hn::Expand(cells, kept_lanes(mask, lane));
}

#else

/// For each mask of a vector, the cell that each lane takes, and -1 where it takes none. Without
/// an instruction for it, `hn::Expand` takes twice as long as this lookup.
alignas(64) inline constexpr auto kSources = [] {
  std::array<std::array<int32_t, kLanes>, 1U << kLanes> sources = {};
  for (unsigned mask = 0; mask < sources.size(); ++mask) {
    int32_t next = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      sources[mask][lane] = (mask >> lane & 1U) != 0 ? next++ : -1;
  }
  return sources;
}();

HWY_INLINE Floats expand(Floats cells, uint32_t mask, int lane) {
  const Ints sources = hn::Load(kI32, kSources[(mask >> lane) % kSources.size()].data());
  const auto indices = hn::IndicesFromVec(kF32, hn::And(sources, hn::Set(kI32, kLanes - 1)));
  return hn::IfNegativeThenZeroElse(hn::BitCast(kF32, sources),
                                    hn::TableLookupLanes(cells, indices));
}

#endif

template <typename Stored>
class FloatDecoder {
 public:
  static constexpr int kCopies = kMaxStreams;

  explicit FloatDecoder(const Panels& weight)
      : data_(weight.data),
        by_column_(weight.layout.is_by_column()),
        panel_bytes_(by_column_ ? kColumnBytes : weight.layout.panel_bytes()),
        column_bytes_(by_column_ ? weight.layout.column_bytes() : kColumnBytes) {}

  HWY_INLINE void start(int64_t panel) { cells_ = data_ + panel * panel_bytes_; }
  HWY_INLINE const std::byte* cells() const { return cells_; }

  template <typename Take>
  HWY_INLINE void decode(int64_t blocks, const Take& take) {
    const std::byte* cells = cells_;
    for (int64_t step = 0; step < blocks * kShortBlock; step += kShortBlock) {
      HWY_UNROLL(8) for (int column = 0; column < kShortBlock; ++column, cells += column_bytes_) {
        if (by_column_) {
          prefetch_near(cells + kShortBlock * 2 * column_bytes_, kColumnBytes);
        } else {
          prefetch_stream(cells, kColumnBytes);
        }
        HWY_UNROLL(8)
        for (int v = 0; v < kPanelVectors; ++v)
          take(step, column, v, load_floats<Stored>(cells + sizeof(Stored) * kLanes * v));
      }
    }
    cells_ = cells;
  }

 private:
  static constexpr int64_t kColumnBytes = sizeof(Stored) * kPanelRows;

  const std::byte* data_;
  bool by_column_;
  int64_t panel_bytes_;
  int64_t column_bytes_;
  const std::byte* cells_ = nullptr;
};

template <typename Stored>
class SqueezedDecoder {
 public:
  static constexpr int kCopies = kMaxStreams;

  explicit SqueezedDecoder(const Panels& weight) : weight_(weight) {}

  HWY_INLINE void start(int64_t panel) {
    cells_ = weight_.data + sizeof(Stored) * weight_.index()[panel];
    masks_ = weight_.masks(panel);
  }
  HWY_INLINE const std::byte* cells() const { return cells_; }

  template <typename Take>
  HWY_INLINE void decode(int64_t blocks, const Take& take) {
    const std::byte* cells = cells_;
    const uint32_t* masks = masks_;
    for (int64_t step = 0; step < blocks * kShortBlock; step += kShortBlock) {
      hwy::Prefetch(masks + 4 * kLineLanes);
      HWY_UNROLL(8) for (int column = 0; column < kShortBlock; ++column) {
        const uint32_t mask = *masks++;
        if (sizeof(Stored) == 4 || column % 2 == 0) prefetch_stream(cells, 1);
        HWY_UNROLL(8) for (int v = 0; v < kPanelVectors; ++v) {
          const size_t before = hwy::PopCount(mask & ((1U << (kLanes * v)) - 1));
          take(step, column, v,
               expand(load_floats<Stored>(cells + sizeof(Stored) * before), mask, kLanes * v));
        }
        cells += sizeof(Stored) * hwy::PopCount(mask);
      }
    }
    cells_ = cells;
    masks_ = masks;
  }

 private:
  const Panels& weight_;
  const std::byte* cells_ = nullptr;
  const uint32_t* masks_ = nullptr;
};

template <typename Stored>
class PairDecoder {
 public:
  static constexpr int kCopies = kMaxStreams;

  explicit PairDecoder(const Panels& weight)
      : data_(weight.data), panel_bytes_(weight.layout.panel_bytes()) {}

  HWY_INLINE void start(int64_t panel) { cells_ = data_ + panel * panel_bytes_; }
  HWY_INLINE const std::byte* cells() const { return cells_; }

  template <typename Take>
  HWY_INLINE void decode(int64_t blocks, const Take& take) {
    for_each_run(blocks, [&](int64_t step, int half, int v, const Kept* kept) HWY_ATTR {
      HWY_UNROLL(4) for (int place = 0; place < 4; ++place) {
        const auto is_here = [&](int i) HWY_ATTR {
          return hn::RebindMask(kF32, hn::Eq(kept[i].places, hn::Set(kI32, place)));
        };
        take(step, 4 * half + place, v,
             hn::IfThenElse(is_here(0), kept[0].values,
                            hn::IfThenElseZero(is_here(1), kept[1].values)));
      }
    });
  }

  /// Calls `take(way, v, values, activations)` for the kept cells alone.
  template <typename Take>
  HWY_INLINE void pair_up(int64_t blocks, const float* x, const Take& take) {
    for_each_run(blocks, [&](int64_t step, int half, int v, const Kept* kept) HWY_ATTR {
      const Floats run = hn::LoadDup128(kF32, x + step + 4 * half);
      HWY_UNROLL(2)
      for (int i = 0; i < 2; ++i)
        take(i, v, kept[i].values,
             hn::TableLookupLanes(run, hn::IndicesFromVec(kF32, kept[i].places)));
    });
  }

 private:
  static constexpr int64_t kColumnBytes = sizeof(Stored) * kPanelRows;

  struct Kept {
    Floats values;
    Ints places;
  };

  template <typename Visit>
  HWY_INLINE void for_each_run(int64_t blocks, const Visit& visit) {
    const std::byte* cells = cells_;
    for (int64_t step = 0; step < blocks * kLongBlock; cells += kWordBytes) {
      const std::byte* const word = cells + kLongBlock / 2 * kColumnBytes;
      prefetch_stream(word, kWordBytes);
      for (int bit = 0; bit < 32; bit += 8, step += kShortBlock, cells += 4 * kColumnBytes) {
        prefetch_stream(cells, 4 * kColumnBytes);
        HWY_UNROLL(8) for (int v = 0; v < kPanelVectors; ++v) {
          const Ints places =
              hn::ShiftRightSame(hn::BitCast(kI32, load_bytes(word + 4 * kLanes * v)), bit);
          const auto kept = [&](int i) HWY_ATTR {
            return Kept{load_floats<Stored>(cells + i * kColumnBytes + sizeof(Stored) * kLanes * v),
                        hn::And(hn::ShiftRightSame(places, 2 * i), hn::Set(kI32, 3))};
          };
          HWY_UNROLL(2) for (int half = 0; half < 2; ++half) {
            const Kept run[2] = {kept(2 * half), kept(2 * half + 1)};
            visit(step, half, v, run);
          }
        }
      }
    }
    cells_ = cells;
  }

  const std::byte* data_;
  int64_t panel_bytes_;
  const std::byte* cells_ = nullptr;
};

template <bool Table, bool Masked>
class CodeDecoder {
 public:
  static constexpr int kCopies = 1;  // It is bound by its arithmetic.

  explicit CodeDecoder(const Panels& weight)
      : weight_(weight), reader_(weight), size_(weight.layout.block()) {}

  HWY_INLINE void start(int64_t panel) {
    reader_.start(panel);
    if (Masked) masks_ = weight_.masks(panel);
  }
  HWY_INLINE const std::byte* cells() const { return reader_.cells(); }

  template <typename Take>
  HWY_INLINE void decode(int64_t blocks, const Take& take) {
    // Short reads let the loads of the next overlap this one's arithmetic.
    constexpr int64_t kAtOnce = 2;
    constexpr int64_t kAheadBytes = 2048;
    const PanelLayout& layout = weight_.layout;
    for (int64_t block = 0, step = 0; block < blocks; ++block) {
      const int64_t own = block % kAtOnce;
      if (own == 0) {
        prefetch_near(reader_.cells() + kAheadBytes, kAtOnce * layout.block_bytes());
        reader_.read(std::min(kAtOnce, blocks - block), tile_);
      }
      for (int64_t quad = own * size_ / 4; quad < (own + 1) * size_ / 4;
           quad += 2, step += kShortBlock) {
        HWY_UNROLL(8) for (int v = 0; v < kPanelVectors; ++v) {
          const Floats scale = hn::Load(kF32, &tile_.scales[own][kLanes * v]);
          const Floats offset =
              layout.has_shifts()
                  ? hn::Load(kF32, &tile_.offsets[own][kLanes * v])
                  : hn::Mul(scale, hn::Set(kF32, static_cast<float>(-layout.center)));
          HWY_UNROLL(8) for (int column = 0; column < kShortBlock; ++column) {
            const Ints four =
                hn::BitCast(kI32, load_bytes(tile_.quads[quad + column / 4] + 4 * kLanes * v));
            const Ints codes =
                hn::And(hn::ShiftRightSame(four, column % 4 * 8), hn::Set(kI32, 255));
            const Floats level =
                Table ? look_up(layout.table.data(), codes) : hn::ConvertTo(kF32, codes);
            Floats values = hn::MulAdd(level, scale, offset);
            if constexpr (Masked)
              values = hn::IfThenElseZero(kept_lanes(masks_[column], kLanes * v), values);
            take(step, column, v, values);
          }
        }
        if (Masked) masks_ += kShortBlock;
      }
    }
  }

 private:
  CodeTile tile_;
  const Panels& weight_;
  TileReader reader_;
  int64_t size_;
  const uint32_t* masks_ = nullptr;
};

/// Calls `visit.operator()<Decoder>()` with the decoder of a layout.
template <typename Visit>
void with_decoder(const PanelLayout& layout, const Visit& visit) {
  if (!layout.has_codes()) {
    return with_float_type(layout.cell, [&]<typename Stored>() HWY_ATTR {
      if (layout.is_masked()) return visit.template operator()<SqueezedDecoder<Stored>>();
      if (layout.order == Order::kTwoOfFour)
        return visit.template operator()<PairDecoder<Stored>>();
      visit.template operator()<FloatDecoder<Stored>>();
    });
  }
  const bool is_table = layout.levels == Levels::kTable;
  if (is_table && layout.is_masked()) return visit.template operator()<CodeDecoder<true, true>>();
  if (is_table) return visit.template operator()<CodeDecoder<true, false>>();
  if (layout.is_masked()) return visit.template operator()<CodeDecoder<false, true>>();
  visit.template operator()<CodeDecoder<false, false>>();
}

template <typename Decoder>
HWY_NOINLINE void decode_into(Decoder& decoder, int64_t blocks, PanelColumn* columns) {
  decoder.decode(blocks, [&](int64_t step, int column, int v, Floats values) HWY_ATTR {
    hn::Store(values, kF32, &columns[step + column][kLanes * v]);
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
