// The int8 GEMM: many inputs share the work of unpacking a stretch of a panel into a `CodeTile`.
#if defined(TORCHSMASH_GEMM_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_GEMM_INT8_INL_H
#undef TORCHSMASH_GEMM_INT8_INL_H
#else
#define TORCHSMASH_GEMM_INT8_INL_H
#endif

#include <numeric>

#include "kernels/cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// A tile's products with the inputs, for codes that `Dot<Bits>` takes. With `PerChannel` scales,
/// the caller applies those and the codes' center, once for all blocks.
template <int Bits, int Block, bool PerChannel>
struct TileProduct {
  static constexpr bool kManyRegisters = HWY_MAX_BYTES >= 64 || HWY_ARCH_ARM_A64;
  static constexpr int kVectors = kManyRegisters || Dot<Bits>::kRegisters == 1 ? 2 : 1;
  static constexpr int kMaxInputs = Dot<Bits>::kRegisters > 1                  ? 4
                                    : kManyRegisters || kAddsVnni || Bits == 4 ? 6
                                                                               : 5;

  const CodeTile& tile;
  int64_t blocks;
  const int64_t* places;  ///< Where each block is, counted from the start of an input.
  bool has_offsets;

  /// Fetching the next stretch is spread over this one's arithmetic: so many lines for each block.
  int64_t lines;
  const std::byte* ahead;
  const std::byte* ahead_end;

  template <int Inputs>
  HWY_NOINLINE void add(const RoundedBlock<Block>* const* x, int64_t lane, PanelColumn* columns) {
    // With 16 registers the integer sums take them all, and the totals stay in memory.
    Floats held[Inputs][kVectors];
    float* const memory = columns->data() + lane;
    const auto for_each = [](const auto& visit) HWY_ATTR __attribute__((always_inline)) {
      HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
        HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) visit(i, v);
      }
    };
    const auto place = [&](int i, int v) { return memory + i * kPanelRows + kLanes * v; };
    const auto update = [&](int i, int v, const auto& change) HWY_ATTR {
      if constexpr (kManyRegisters) {
        held[i][v] = change(held[i][v]);
      } else {
        hn::Store(change(hn::Load(kF32, place(i, v))), kF32, place(i, v));
      }
    };
    const RoundedBlock<Block>* inputs[Inputs];
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) inputs[i] = x[i];
    if (kManyRegisters)
      for_each([&](int i, int v) HWY_ATTR { held[i][v] = hn::Load(kF32, place(i, v)); });
    for (int64_t block = 0; !PerChannel && has_offsets && block < blocks; ++block) {
      for_each([&](int i, int v) HWY_ATTR {
        const Floats offset = hn::Load(kF32, &tile.offsets[block][lane + kLanes * v]);
        const Floats sum = all(inputs[i][places[block]].sum);
        update(i, v, [&](Floats total) HWY_ATTR { return hn::MulAdd(offset, sum, total); });
      });
    }
    const std::byte* next = ahead;
    const int64_t fetched = next < ahead_end ? lines * kLineBytes : 0;
    const CodeTile& codes = tile;
    const int64_t* const own_places = places;
    for (int64_t block = 0, count = blocks; block < count; ++block) {
      HWY_UNROLL(1)
      for (const std::byte* const end = next + fetched; next != end; next += kLineBytes)
        prefetch_far(next);
      const int64_t at = own_places[block];
      Dot<Bits> sums[Inputs][kVectors];
      for_each([&](int i, int v)
                   HWY_ATTR { sums[i][v].start(PerChannel ? &kNoStart : &inputs[i][at].start); });
      HWY_UNROLL(8) for (int quad = 0; quad < Block / 4; ++quad) {
        const std::byte* const word = codes.quads[block * Block / 4 + quad] + 4 * lane;
        Bytes levels[kVectors];
        each<kVectors>([&](int v) HWY_ATTR { levels[v] = load_bytes(word + 4 * kLanes * v); });
        each<Inputs>([&](int i) HWY_ATTR {
          const SignedBytes four = broadcast_quad(&inputs[i][at].codes[4 * quad]);
          each<kVectors>([&](int v) HWY_ATTR {
            sums[i][v].add(quad, levels[v], four);
            sums[i][v].fence_sums();
          });
        });
      }
      Floats scales[kVectors];
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v)
        scales[v] = hn::Load(kF32, &codes.scales[block][lane + kLanes * v]);
      HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
        const Floats scale = all(inputs[i][at].scale);
        const Floats undo = all(inputs[i][at].undo);
        HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) {
          update(i, v, [&](Floats total) HWY_ATTR {
            const Ints sum = sums[i][v].total();
            return PerChannel ? hn::MulAdd(hn::ConvertTo(kF32, sum), scale, total)
                              : hn::MulAdd(scaled_sums(sum, scale, undo), scales[v], total);
          });
        }
      }
      if (!kManyRegisters) asm volatile("" ::: "memory");  // Keeps the totals out of the registers.
    }
    ahead = next;
    if (kManyRegisters)
      for_each([&](int i, int v) HWY_ATTR { hn::Store(held[i][v], kF32, place(i, v)); });
  }
};

template <int Bits, int Block, bool PerChannel>
HWY_NOINLINE void multiply_tiles(const Panels& weight, const RoundedInputs& inputs,
                                 const Output& out) {
  using Product = TileProduct<Bits, Block, PerChannel>;
  constexpr int64_t kWidth = Product::kVectors * kLanes;
  const PanelLayout& layout = weight.layout;
  const int64_t count = inputs.count;
  const int64_t blocks = layout.blocks();
  const auto place_of = [&](int64_t block) {
    return inputs.blocks == nullptr ? block : inputs.blocks[block];
  };
  const RoundedBlock<Block>* x[kInputsPerPass];
  float initial[kInputsPerPass];
  for (int64_t i = 0; i < count; ++i) {
    x[i] = reinterpret_cast<const RoundedBlock<Block>*>(inputs.x) +
           (inputs.starts == nullptr ? i * blocks : inputs.starts[i]);
    initial[i] = 0;
  }
  for (int64_t block = 0; PerChannel && block < blocks; ++block) {
    const auto center = static_cast<float>(center_for_dot(layout));
    const int64_t at = place_of(block);
    HWY_UNROLL(4) for (int64_t i = 0; i < count; ++i) initial[i] -= center * x[i][at].sum;
  }
  const int64_t stretch = divide_up(blocks, divide_up(blocks, CodeTile::kBlocks));
  const int64_t calls = divide_up(count, Product::kMaxInputs) * (kPanelRows / kWidth);
  const int64_t lines =
      layout.is_by_column() ? 0 : divide_up(layout.block_bytes() / kLineBytes, calls);
  const Bytes table = table_bytes(layout);
  TileReader reader(weight);
  CodeTile tile;
  HWY_ALIGN PanelColumn partial[kInputsPerPass];
  for (auto [panel, end] = panels_of(out); panel < end; ++panel) {
    PanelOutput output(out, panel);
    const Range lanes = {output.lanes().begin / kWidth * kWidth, output.lanes().end};
    reader.start(panel);
    for (int64_t first = 0; first < blocks; first += stretch) {
      const int64_t length = std::min(stretch, blocks - first);
      const bool is_last = first + length == blocks;
      reader.read(length, tile);
      if (PerChannel && is_last) output.scale_by(tile.scales[0]);
      if (layout.levels == Levels::kTable) {
        auto* const codes = reinterpret_cast<uint8_t*>(tile.quads);
        for (int64_t i = 0; i < length * Block * kPanelRows; i += 4 * kLanes)
          hn::Store(hn::TableLookupBytes(table, hn::Load(kU8, codes + i)), kU8, codes + i);
      }
      int64_t places[CodeTile::kBlocks];
      for (int64_t i = 0; i < length; ++i) places[i] = place_of(first + i);
      Product product = {tile,
                         length,
                         places,
                         layout.has_shifts(),
                         lines,
                         reader.cells(),
                         reader.cells() + length * layout.block_bytes()};
      int64_t stored = 0;
      for_each_team<Product::kMaxInputs>(count, [&]<int Inputs>(int64_t input) HWY_ATTR {
        PanelColumn* const sums = partial + input - (stretch == blocks ? stored : 0);
        for (int i = 0; first == 0 && i < Inputs; ++i) {
          HWY_UNROLL(8)
          for (int lane = 0; lane < kPanelRows; lane += kLanes)
            hn::Store(all(initial[input + i]), kF32, &sums[i][lane]);
        }
        if (is_last) output.prefetch(input, Inputs);
        for (int64_t lane = lanes.begin; lane < lanes.end; lane += kWidth)
          product.template add<Inputs>(x + input, lane, sums);
        const int64_t done = input + Inputs;
        if (!is_last || (done - stored < kInputsPerStore && done < count)) return;
        output.store(stored, done - stored, sums - (input - stored));
        stored = done;
      });
    }
  }
}

inline void multiply_many(const Panels& weight, const RoundedInputs& inputs, const Output& out) {
  const PanelLayout& layout = weight.layout;
  const auto multiply = [&]<int Bits>() HWY_ATTR {
    if (layout.block() == kShortBlock)
      return multiply_tiles<Bits, kShortBlock, false>(weight, inputs, out);
    if (layout.groups() == 1 && !layout.has_shifts())
      return multiply_tiles<Bits, kLongBlock, true>(weight, inputs, out);
    multiply_tiles<Bits, kLongBlock, false>(weight, inputs, out);
  };
  const int bits = dot_bits(layout.level_bits(), !inputs.is_static);
  if (bits == dot_bits(4, false)) return multiply.operator()<dot_bits(4, false)>();
  if (bits == dot_bits(5, false)) return multiply.operator()<dot_bits(5, false)>();
  if (bits == dot_bits(7, false)) return multiply.operator()<dot_bits(7, false)>();
  multiply.operator()<dot_bits(8, false)>();
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
