// Codes times activations rounded to 8 bits.
//
// A 32-bit lane holds four codes of one weight row, and four activations are broadcast to every
// lane. Products are summed exactly in integers over a block, then scaled into float totals. One
// input is bound by memory, and streams the cells as they are. More share the work of a `CodeTile`.
#if defined(TORCHSMASH_MATMUL_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_MATMUL_INT8_INL_H
#undef TORCHSMASH_MATMUL_INT8_INL_H
#else
#define TORCHSMASH_MATMUL_INT8_INL_H
#endif

#include "kernels/cpu/codes-inl.h"
#include "kernels/cpu/rows-inl.h"
#include "kernels/cpu/skipping-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// One input's sums with one vector of rows of a dense block.
template <int Bits, int Block, bool Table>
HWY_INLINE Ints dense_sums(const std::byte* words, const RoundedBlock<Block>& x, Bytes table) {
  Dot<dot_bits(Table ? 8 : Bits)> sums;
  sums.start(&x.start);
  HWY_UNROLL(8) for (int quad = 0; quad < Block / 4; ++quad) {
    const Bytes codes = load_quad<Bits>(words, quad);
    sums.add(quad, Table ? hn::TableLookupBytes(table, codes) : codes,
             broadcast_quad(&x.codes[4 * quad]));
  }
  return sums.total();
}

/// The same for 2:4, where a shuffle gives each kept code its activation.
template <int Bits>
HWY_INLINE Ints pair_sums(const std::byte* words, const RoundedBlock<kLongBlock>& x, Ints zero) {
  static constexpr int32_t kNothing = 0;
  const Bytes run_starts = hn::BitCast(kU8, hn::Set(kI32, 0x0C080400));
  using Sums = Dot<dot_bits(Bits)>;
  Sums sums;
  Dot<dot_bits(1)> activations;
  sums.start(&kStartBits);
  activations.start(&kNothing);
  HWY_UNROLL(4) for (int quad = 0; quad < 4; ++quad) {
    const Bytes places = hn::Or(load_quad<2>(words + Bits / 2 * kWordBytes, quad), run_starts);
    const SignedBytes kept = hn::TableLookupBytes(hn::LoadDup128(kI8, &x.codes[quad / 2 * 16]),
                                                  hn::BitCast(kI8, places));
    sums.add(quad, load_quad<Bits>(words, quad), kept);
    activations.add(quad, hn::Set(kU8, 1), kept);
  }
  return hn::NegMulAdd(hn::Sub(zero, hn::Set(kI32, Sums::kBias)), activations.total(),
                       sums.total());
}

template <int Bits, int Block, bool Table, bool Pairs>
void stream_codes(const Panels& weight, const RoundedBlock<Block>* x, const Output& out) {
  constexpr int64_t kBlockBytes = Pairs ? (Bits / 2 + 1) * kWordBytes : Bits * Block * 4;
  const Bytes table = table_bytes(weight.layout);
  const int64_t blocks = weight.layout.blocks();
  GroupReader groups(weight);
  sum_streams<kStreams>(
      out, [&](int64_t panel, int64_t gap, int64_t count, PanelColumn* totals) HWY_ATTR {
        groups.start(panel);
        for (int64_t block = 0; block < blocks; ++block, groups.next_block()) {
          const RoundedBlock<Block>& input = x[block];
          for (int64_t stream = 0; stream < count; ++stream) {
            const std::byte* const cells =
                weight.data + ((panel + stream * gap) * blocks + block) * kBlockBytes;
            prefetch_stream(cells, kBlockBytes);
            groups.prefetch(groups.skip(stream * gap), 4);
            HWY_UNROLL(8) for (int lane = 0; lane < kPanelRows; lane += kLanes) {
              const int64_t row = groups.skip(stream * gap) + lane;
              Ints sums;
              if constexpr (Pairs) {
                sums = pair_sums<Bits>(cells + 4 * lane, input, groups.code_of_zero(row));
              } else {
                sums = dense_sums<Bits, Block, Table>(cells + 4 * lane, input, table);
              }
              Floats total =
                  add_scaled(sums, input, groups.scale(row), hn::Load(kF32, &totals[stream][lane]));
              if (!Pairs && groups.has_shifts())
                total = hn::MulAdd(groups.offset(row), hn::Set(kF32, input.sum), total);
              hn::Store(total, kF32, &totals[stream][lane]);
            }
          }
        }
      });
}

inline void multiply_one(const Panels& weight, const std::byte* rounded, const Output& out) {
  const PanelLayout& layout = weight.layout;
  with_code_type(layout, [&]<int Bits, int Block>() HWY_ATTR {
    const auto* const x = reinterpret_cast<const RoundedBlock<Block>*>(rounded);
    if constexpr (Bits == 4) {
      if (layout.levels == Levels::kTable)
        return stream_codes<Bits, Block, true, false>(weight, x, out);
    }
    if constexpr (Bits % 4 == 0 && Block == kLongBlock) {
      if (layout.order == Order::kTwoOfFour)
        return stream_codes<Bits, Block, false, true>(weight, x, out);
    }
    if constexpr (Bits % 4 == 0) {
      if (layout.is_by_column()) return skip_codes<Bits, Block>(weight, x, out);
    }
    stream_codes<Bits, Block, false, false>(weight, x, out);
  });
}

/// A tile's products with the inputs, for codes that `Dot<Bits>` takes.
template <int Bits, int Block>
struct TileProduct {
  static constexpr bool kManyRegisters = HWY_MAX_BYTES >= 64 || HWY_ARCH_ARM_A64;
  static constexpr int kVectors = kManyRegisters || Dot<Bits>::kRegisters == 1 ? 2 : 1;
  static constexpr int kMaxInputs = kManyRegisters && Dot<Bits>::kRegisters == 1 ? 6 : 4;

  const CodeTile& tile;
  int64_t blocks;
  int64_t stride;  ///< From one input's blocks to the next one's.
  bool has_offsets;

  /// Fetching the next stretch is spread over this one's arithmetic: so many lines for each block.
  int64_t lines;
  const std::byte* ahead;
  const std::byte* ahead_end;

  template <int Inputs>
  HWY_NOINLINE void add(const RoundedBlock<Block>* x, int64_t lane, const Totals& place) {
    Floats totals[Inputs][kVectors];
    const RoundedBlock<Block>* inputs[Inputs];
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      inputs[i] = x + i * stride;
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v)
        totals[i][v] = hn::LoadU(kF32, place.at(i, kLanes * v).from);
    }
    for (int64_t block = 0; has_offsets && block < blocks; ++block) {
      HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
        HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) {
          const Floats offset = hn::Load(kF32, &tile.offsets[block][lane + kLanes * v]);
          totals[i][v] = hn::MulAdd(offset, hn::Set(kF32, inputs[i][block].sum), totals[i][v]);
        }
      }
    }
    const std::byte* next = ahead;
    const int64_t fetched = next < ahead_end ? lines * kLineBytes : 0;
    for (int64_t block = 0; block < blocks; ++block) {
      HWY_UNROLL(1)
      for (const std::byte* const end = next + fetched; next != end; next += kLineBytes)
        prefetch_far(next);
      Dot<Bits> sums[Inputs][kVectors];
      HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
        HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) sums[i][v].start(&inputs[i][block].start);
      }
      HWY_UNROLL(8) for (int quad = 0; quad < Block / 4; ++quad) {
        const std::byte* const word = tile.quads[block * Block / 4 + quad] + 4 * lane;
        HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
          const SignedBytes four = broadcast_quad(&inputs[i][block].codes[4 * quad]);
          HWY_UNROLL(2)
          for (int v = 0; v < kVectors; ++v)
            sums[i][v].add(quad, load_bytes(word + 4 * kLanes * v), four);
        }
      }
      HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
        HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) {
          const Floats scale = hn::Load(kF32, &tile.scales[block][lane + kLanes * v]);
          totals[i][v] = add_scaled(sums[i][v].total(), inputs[i][block], scale, totals[i][v]);
        }
      }
    }
    ahead = next;
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v) hn::StoreU(totals[i][v], kF32, place.at(i, kLanes * v).to);
    }
  }
};

template <int Bits, int Block>
void multiply_many(const Panels& weight, const std::byte* rounded, int64_t count,
                   const Output& out) {
  using Product = TileProduct<Bits, Block>;
  constexpr int64_t kWidth = Product::kVectors * kLanes;
  const PanelLayout& layout = weight.layout;
  const auto* const x = reinterpret_cast<const RoundedBlock<Block>*>(rounded);
  const int64_t blocks = layout.blocks();
  const int64_t calls = divide_up(count, Product::kMaxInputs) * (kPanelRows / kWidth);
  const int64_t lines =
      layout.is_by_column() ? 0 : divide_up(layout.block_bytes() / kLineBytes, calls);
  const Bytes table = table_bytes(layout);
  TileReader reader(weight);
  CodeTile tile;
  const auto add = [&](int64_t first, int64_t length, const Totals& totals) HWY_ATTR {
    reader.read(length, tile);
    if (layout.levels == Levels::kTable) {
      auto* const codes = reinterpret_cast<uint8_t*>(tile.quads);
      for (int64_t i = 0; i < length * Block * kPanelRows; i += 4 * kLanes)
        hn::Store(hn::TableLookupBytes(table, hn::Load(kU8, codes + i)), kU8, codes + i);
    }
    Product product = {tile,
                       length,
                       blocks,
                       layout.has_shifts(),
                       lines,
                       reader.cells(),
                       reader.cells() + length * layout.block_bytes()};
    for_each_team<Product::kMaxInputs>(count, [&]<int Inputs>(int64_t input) HWY_ATTR {
      for (int64_t lane = 0; lane < kPanelRows; lane += kWidth)
        product.template add<Inputs>(x + input * blocks + first, lane, totals.at(input, lane));
    });
  };
  for (auto [panel, end] = panels_of(out); panel < end; ++panel) {
    reader.start(panel);
    sum_stretches(PanelOutput(out, panel), count, blocks,
                  divide_up(blocks, divide_up(blocks, CodeTile::kBlocks)), add);
  }
}

inline void matmul_int8(const Panels& weight, const std::byte* rounded, int64_t count,
                        const Output& out) {
  const PanelLayout& layout = weight.layout;
  if (layout.is_by_row()) {
    return for_each_dense_panel(weight, out, [&](const Panels& panel, const Output& part) HWY_ATTR {
      matmul_int8(panel, rounded, count, part);
    });
  }
  if (layout.is_by_column() ? skips_columns(layout, true, count) : count == 1)
    return multiply_one(weight, rounded, out);
  with_count<7>(level_bits(layout) - 1, [&]<int Count>() HWY_ATTR {
    constexpr int kBits = dot_bits(Count + 1);
    if constexpr ((Count + 1) % 4 == 0) {
      if (layout.block() == kShortBlock)
        return multiply_many<kBits, kShortBlock>(weight, rounded, count, out);
    }
    multiply_many<kBits, kLongBlock>(weight, rounded, count, out);
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
