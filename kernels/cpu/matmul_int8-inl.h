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

#include "kernels/cpu/gemm_int8-inl.h"
#include "kernels/cpu/rows-inl.h"
#include "kernels/cpu/skipping-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// One input's sums with one vector of rows of a dense block.
template <int DotBits, int Block, typename Read>
HWY_INLINE Ints dense_sums(const RoundedBlock<Block>& x, const Read& levels_of_quad) {
  Dot<DotBits> sums;
  sums.start(&x.start);
  HWY_UNROLL(8) for (int quad = 0; quad < Block / 4; ++quad) {
    sums.add(quad, levels_of_quad(quad), broadcast_quad(&x.codes[4 * quad]));
  }
  return sums.total();
}

/// The same for 2:4, where a shuffle gives each kept code its activation.
template <int Bits>
HWY_INLINE Ints pair_sums(const std::byte* words, const RoundedBlock<kLongBlock>& x, Ints zero) {
  const Bytes run_starts = hn::BitCast(kU8, hn::Set(kI32, 0x0C080400));
  using Sums = Dot<dot_bits(Bits, false)>;
  Sums sums;
  Dot<dot_bits(1, false)> activations;
  sums.start(&kStartBits);
  activations.start(&kNoStart);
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

template <int Bits, int Block, bool Table, bool Pairs, int DotBits = 0>
void stream_codes(const Panels& weight, const RoundedBlock<Block>* x, const Output& out) {
  constexpr int64_t kBlockBytes = Pairs ? (Bits / 2 + 1) * kWordBytes : Bits * Block * 4;
  const Bytes table = table_bytes(weight.layout);
  const int64_t blocks = weight.layout.blocks();
  GroupReader groups(weight);
  sum_streams<kMaxStreams>(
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
                sums = dense_sums<DotBits>(input, [&](int quad) HWY_ATTR {
                  const Bytes codes = load_quad<Bits>(cells + 4 * lane, quad);
                  return Table ? hn::TableLookupBytes(table, codes) : codes;
                });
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

/// Decoding keeps a core busier than the memory does, so this reads one panel at a time, and holds
/// its totals in registers.
template <int Bits>
HWY_NOINLINE HWY_FLATTEN void stream_trellis(const Panels& weight,
                                             const RoundedBlock<kLongBlock>* x, const Output& out) {
  constexpr int64_t kBlockBytes = Bits * kWordBytes;
  constexpr int64_t kAheadBytes = 2048;
  constexpr int kLevelBits = PanelLayout{.bits = Bits, .levels = Levels::kTrellis}.level_bits();
  const TrellisDecoder trellis(weight.layout);
  const int64_t blocks = weight.layout.blocks();
  const int64_t group_blocks = weight.layout.padded_group() / kLongBlock;
  GroupReader groups(weight);
  for (auto [panel, end] = panels_of(out); panel < end; ++panel) {
    const std::byte* cells =
        weight.data + weight.layout.lead_bytes() + panel * blocks * kBlockBytes;
    HWY_ALIGN PanelColumn totals = {};
    for (int64_t first = 0; first < blocks; first += group_blocks) {
      groups.start(panel, first);
      groups.prefetch(0, 4);
      Floats partial[kPanelVectors];
      HWY_UNROLL(8) for (Floats& one : partial) one = hn::Zero(kF32);
      for (int64_t block = first; block < std::min(first + group_blocks, blocks);
           ++block, cells += kBlockBytes) {
        const RoundedBlock<kLongBlock>& input = x[block];
        prefetch_near(cells + kAheadBytes, kBlockBytes);
        const std::byte* const above = trellis.block_above(cells, panel);
        HWY_UNROLL(8) for (int v = 0; v < kPanelVectors; ++v) {
          const Ints sums = dense_sums<dot_bits(kLevelBits, true)>(input, [&](int quad) HWY_ATTR {
            return trellis.levels<Bits>(cells, above, v * kLanes, quad);
          });
          partial[v] = hn::Add(partial[v], scaled_sums(sums, all(input.scale), all(input.undo)));
        }
      }
      HWY_UNROLL(8) for (int v = 0; v < kPanelVectors; ++v) {
        float* const own = &totals[v * kLanes];
        hn::Store(hn::MulAdd(partial[v], groups.scale(v * kLanes), hn::Load(kF32, own)), kF32, own);
      }
    }
    PanelOutput(out, panel).store(0, 1, &totals);
  }
}

inline void multiply_one(const Panels& weight, const RoundedInputs& input, const Output& out) {
  const PanelLayout& layout = weight.layout;
  with_code_type(layout, [&]<int Bits, int Block>() HWY_ATTR {
    const auto* const x = reinterpret_cast<const RoundedBlock<Block>*>(input.x);
    if constexpr (Bits <= 5 && Block == kLongBlock) {
      if (layout.levels == Levels::kTrellis)
        return input.is_static ? multiply_many(weight, input, out)
                               : stream_trellis<Bits>(weight, x, out);
    }
    if constexpr (Bits == 4) {
      if (layout.levels == Levels::kTable)
        return stream_codes<Bits, Block, true, false, dot_bits(8, false)>(weight, x, out);
    }
    if constexpr (Bits % 4 == 0 && Block == kLongBlock) {
      if (layout.order == Order::kTwoOfFour)
        return stream_codes<Bits, Block, false, true>(weight, x, out);
    }
    if constexpr (Bits % 4 == 0) {
      if (layout.is_by_column()) return skip_codes<Bits, Block>(weight, x, out);
    }
    if (input.is_static)
      return stream_codes<Bits, Block, false, false, dot_bits(Bits, false)>(weight, x, out);
    stream_codes<Bits, Block, false, false, dot_bits(Bits, true)>(weight, x, out);
  });
}

inline void matmul_int8(const Panels& weight, const RoundedInputs& inputs, const Output& out) {
  const PanelLayout& layout = weight.layout;
  if (layout.is_by_row()) {
    return for_each_dense_panel(weight, out, [&](const Panels& panel, const Output& part) HWY_ATTR {
      matmul_int8(panel, inputs, part);
    });
  }
  const bool is_one = inputs.count == 1 && inputs.starts == nullptr;
  if (is_one && (!layout.is_by_column() || skips_columns(layout, true, 1)))
    return multiply_one(weight, inputs, out);
  multiply_many(weight, inputs, out);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
