// Codes times activations rounded to 8 bits. Highway includes this once for each instruction set.
//
// A 32-bit lane holds four codes of one weight row, and four activations are broadcast to every
// lane. Products are summed exactly in integers over a block, then scaled into float totals.
#if defined(TORCHSMASH_MATMUL_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_MATMUL_INT8_INL_H
#undef TORCHSMASH_MATMUL_INT8_INL_H
#else
#define TORCHSMASH_MATMUL_INT8_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cmath>
#include <cstring>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

template <int Block>
HWY_INLINE void round_block(const float* x, RoundedBlock<Block>& out) {
  const hn::CappedTag<float, HWY_MIN(Block, kLanes)> f32;
  const hn::RebindToSigned<decltype(f32)> i32;
  const hn::Rebind<int8_t, decltype(f32)> i8;
  constexpr int kWidth = hn::MaxLanes(f32);

  // Magnitudes are compared as integers, among which NaN is the largest and cannot get lost.
  auto largest = hn::Zero(i32);
  for (int i = 0; i < Block; i += kWidth) {
    largest = hn::Max(largest, hn::BitCast(i32, hn::Abs(hn::LoadU(f32, x + i))));
  }
  const auto peak = hwy::BitCastScalar<float>(hn::ReduceMax(i32, largest));
  constexpr float kSmallestPeak = 1e-36F;  // Below it 127 / peak overflows.
  const auto inverse = hn::Set(f32, peak > kSmallestPeak ? 127 / peak : 0);
  auto sums = hn::Zero(i32);
  for (int i = 0; i < Block; i += kWidth) {
    const auto codes = hn::NearestInt(hn::Mul(hn::LoadU(f32, x + i), inverse));
    hn::StoreU(hn::DemoteTo(i8, codes), i8, out.codes.data() + i);
    sums = hn::Add(sums, codes);
  }
  out.scale = peak / 127;
  out.sum = out.scale * static_cast<float>(hn::ReduceSum(i32, sums));
}

template <int Block>
HWY_INLINE void encode_block(const float* x, float step, int shift, RoundedBlock<Block>& out) {
  const hn::CappedTag<float, HWY_MIN(Block, kLanes)> f32;
  const hn::RebindToSigned<decltype(f32)> i32;
  const hn::Rebind<int8_t, decltype(f32)> i8;
  constexpr int kWidth = hn::MaxLanes(f32);

  const auto inverse = hn::Set(f32, 1 / step);
  auto sums = hn::Zero(f32);
  for (int i = 0; i < Block; i += kWidth) {
    const auto levels = hn::Round(hn::Mul(hn::LoadU(f32, x + i), inverse));
    const auto codes = hn::Sub(hn::NearestInt(levels), hn::Set(i32, shift));
    hn::StoreU(hn::DemoteTo(i8, codes), i8, out.codes.data() + i);
    sums = hn::Add(sums, levels);
  }
  out.sum = step * (hn::ReduceSum(f32, sums) - static_cast<float>(Block * shift));
  out.scale = std::isnan(out.sum) ? out.sum : step;
}

/// Calls `convert(values, block)` for each block of a row. `padding` must get the code 0.
template <int Block, typename Convert>
void convert_row(const PanelLayout& layout, const float* x, float padding, std::byte* rounded,
                 const Convert& convert) {
  static_assert(sizeof(RoundedBlock<Block>) == Block + 8);
  auto* out = reinterpret_cast<RoundedBlock<Block>*>(rounded);
  for (int64_t group = 0, groups = layout.groups(); group < groups; ++group) {
    int64_t left = layout.group_length(group);
    for (; left >= Block; left -= Block, x += Block) convert(x, *out++);
    if (left > 0) {
      float padded[Block];
      std::fill(std::copy_n(x, left, padded), padded + Block, padding);
      convert(padded, *out++);
      x += left;
    }
  }
}

inline void round_activations(const PanelLayout& layout, const float* x, std::byte* rounded) {
  const auto convert = [](const float* values, auto& block)
                           HWY_ATTR { round_block(values, block); };
  if (layout.block() == kLongBlock) return convert_row<kLongBlock>(layout, x, 0, rounded, convert);
  convert_row<kShortBlock>(layout, x, 0, rounded, convert);
}

inline void encode_activations(const PanelLayout& layout, const float* x, float step, int shift,
                               std::byte* rounded) {
  const auto convert = [=](const float* values, auto& block)
                           HWY_ATTR { encode_block(values, step, shift, block); };
  const float padding = step * static_cast<float>(shift);
  if (layout.block() == kLongBlock)
    return convert_row<kLongBlock>(layout, x, padding, rounded, convert);
  convert_row<kShortBlock>(layout, x, padding, rounded, convert);
}

/// Stops the compiler from regrouping a chain of additions, which would spill registers.
template <typename Vector>
HWY_INLINE void pin([[maybe_unused]] Vector& vector) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm("" : "+v"(vector.raw));
#endif
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3

/// Sums of unsigned codes times signed activations, for x86 without VNNI.
///
/// Its byte multiply gives 16-bit sums of pairs, which a full byte would saturate. So codes go in
/// as nibbles, whose sums last a whole block: 8 quads x 2 x 15 x 128 = 30720 < 32767.
template <bool FullBytes>
struct Dot {
  static constexpr int kRegisters = FullBytes ? 2 : 1;
  hn::Vec<decltype(kI16)> low;
  hn::Vec<decltype(kI16)> high;

  HWY_INLINE void add(bool first, Bytes codes, hn::Vec<decltype(kI8)> x) {
    const Bytes nibbles = FullBytes ? hn::And(codes, hn::Set(kU8, 15)) : codes;
    const auto pairs = hn::SatWidenMulPairwiseAdd(kI16, nibbles, x);
    low = first ? pairs : hn::Add(low, pairs);
    pin(low);
    if constexpr (FullBytes) {
      const auto upper = hn::SatWidenMulPairwiseAdd(kI16, hn::ShiftRight<4>(codes), x);
      high = first ? upper : hn::Add(high, upper);
      pin(high);
    }
  }

  HWY_INLINE Ints total() const {
    const Ints sum = hn::WidenMulPairwiseAdd(kI32, low, hn::Set(kI16, 1));
    if constexpr (!FullBytes) return sum;
    return hn::Add(sum, hn::WidenMulPairwiseAdd(kI32, high, hn::Set(kI16, 16)));
  }
};

#else

/// Sums of unsigned codes times signed activations: one instruction with VNNI or NEON dot products.
template <bool FullBytes>
struct Dot {
  static constexpr int kRegisters = 1;
  Ints sum;

  HWY_INLINE void add(bool first, Bytes codes, hn::Vec<decltype(kI8)> x) {
    sum = hn::SumOfMulQuadAccumulate(kI32, codes, x, first ? hn::Zero(kI32) : sum);
  }

  HWY_INLINE Ints total() const { return sum; }
};

#endif

enum class Codes { kNibbles, kBytes, kTable };

template <Codes Kind, int Block>
class Int8Product {
 public:
  Int8Product(const Panels& weight, const std::byte* rounded, const Output& out)
      : weight_(weight),
        groups_(weight, Kind == Codes::kTable ? kTableCenter : weight.layout.center),
        x_(reinterpret_cast<const RoundedBlock<Block>*>(rounded)),
        out_(out),
        blocks_(weight.layout.padded_columns() / Block),
        blocks_per_group_(weight.layout.padded_group() / Block),
        group_count_(weight.layout.groups()) {
    if constexpr (Kind == Codes::kTable) {
      std::ranges::transform(weight.layout.table, table_, [](float level) {
        return static_cast<uint8_t>(level + kTableCenter);
      });
    }
  }

  void run(int64_t count) const {
    const int64_t end = divide_up(out_.rows.end, kPanelRows);
    for (int64_t first = 0; first < count; first += kInputsPerPass) {
      const int64_t last = std::min(count, first + kInputsPerPass);
      for (int64_t panel = out_.rows.begin / kPanelRows; panel < end; ++panel) {
        int64_t input = first;
        for (; input + 4 <= last; input += 4) run_panel<4>(panel, input);
        for (; input + 2 <= last; input += 2) run_panel<2>(panel, input);
        if (input < last) run_panel<1>(panel, input);
      }
    }
  }

 private:
  using Sums = Dot<Kind != Codes::kNibbles>;
  static constexpr float kTableCenter = 128;  // Makes a table's levels unsigned.
  static constexpr int kSteps = Block / kStepColumns;
  static constexpr int64_t kQuadBytes = 4 * kPanelRows;
  static constexpr int64_t kStepBytes = Kind == Codes::kBytes ? 2 * kQuadBytes : kQuadBytes;
  static constexpr int64_t kPrefetchBytes = 2048;

  template <int Inputs>
  HWY_INLINE void run_panel(int64_t panel, int64_t input) const {
    // A quarter of the registers hold integer sums, and as many again hold totals. One input is
    // worth spills: a second sweep over its panel would leave the memory idle, and cost 30%.
    constexpr int kSumRegisters = HWY_TARGET == HWY_AVX2 && Inputs > 1 ? 4 : 8;
    constexpr int kVectors =
        std::clamp(kSumRegisters / (Inputs * Sums::kRegisters), 1, std::min(kPanelVectors, 4));
    for (int64_t lane = 0; lane < kPanelRows; lane += kVectors * kLanes) {
      run_tile<Inputs, kVectors>(panel, lane, input);
    }
  }

  /// The codes of one half of a step, a byte each.
  HWY_INLINE static Bytes load_quad(const std::byte* step, int half, Bytes table) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(step);
    if constexpr (Kind == Codes::kBytes) return hn::Load(kU8, bytes + half * kQuadBytes);
    const Bytes pairs = hn::Load(kU8, bytes);
    const Bytes codes = half == 0 ? hn::And(pairs, hn::Set(kU8, 15)) : hn::ShiftRight<4>(pairs);
    if constexpr (Kind == Codes::kTable) return hn::TableLookupBytes(table, codes);
    return codes;
  }

  template <int Inputs, int Vectors>
  HWY_NOINLINE void run_tile(int64_t panel, int64_t lane, int64_t input) const {
    const Bytes table = hn::LoadDup128(kU8, table_);
    const GroupReader groups = groups_;
    const int64_t blocks = blocks_;
    const std::byte* cells = weight_.data + panel * blocks * kSteps * kStepBytes + 4 * lane;
    const RoundedBlock<Block>* x = x_ + input * blocks;
    int64_t scale_index = panel * group_count_ * kPanelRows + lane;
    int64_t left_in_group = blocks_per_group_;

    Floats totals[Inputs][Vectors];
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) totals[i][v] = hn::Zero(kF32);
    }
    for (const auto* end = x + blocks; x != end; ++x) {
      Sums sums[Inputs][Vectors] = {};
      HWY_UNROLL(4) for (int step = 0; step < kSteps; ++step, cells += kStepBytes) {
        HWY_UNROLL(4) for (int64_t line = 0; line < kStepBytes; line += 64) {
          hwy::Prefetch(cells + kPrefetchBytes + line);
        }
        HWY_UNROLL(2) for (int half = 0; half < 2; ++half) {
          Bytes codes[Vectors];
          HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
            codes[v] = load_quad(cells + 4 * kLanes * v, half, table);
          }
          HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
            int32_t quad = 0;
            std::memcpy(&quad, x[i * blocks].codes.data() + 8 * step + 4 * half, 4);
            const auto four = hn::BitCast(kI8, hn::Set(kI32, quad));
            HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
              sums[i][v].add(step == 0 && half == 0, codes[v], four);
            }
          }
        }
      }
      HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
        const Affine group = groups.read(scale_index + kLanes * v);
        HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
          const RoundedBlock<Block>& block = x[i * blocks];
          const Floats dot =
              hn::Mul(hn::ConvertTo(kF32, sums[i][v].total()), hn::Set(kF32, block.scale));
          totals[i][v] = hn::MulAdd(group.offset, hn::Set(kF32, block.sum), totals[i][v]);
          totals[i][v] = hn::MulAdd(group.scale, dot, totals[i][v]);
        }
      }
      if (--left_in_group == 0) {
        left_in_group = blocks_per_group_;
        scale_index += kPanelRows;
      }
    }
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
        store_totals(totals[i][v], input + i, panel * kPanelRows + lane + kLanes * v, out_);
      }
    }
  }

  const Panels& weight_;
  GroupReader groups_;
  const RoundedBlock<Block>* x_;
  const Output& out_;
  int64_t blocks_;
  int64_t blocks_per_group_;
  int64_t group_count_;
  alignas(16) uint8_t table_[16] = {};
};

template <int Block>
void multiply_blocks(const Panels& weight, const std::byte* rounded, int64_t count,
                     const Output& out) {
  if (weight.layout.levels == Levels::kTable) {
    Int8Product<Codes::kTable, Block>(weight, rounded, out).run(count);
  } else if (weight.layout.cell == Cell::kNibble) {
    Int8Product<Codes::kNibbles, Block>(weight, rounded, out).run(count);
  } else {
    Int8Product<Codes::kBytes, Block>(weight, rounded, out).run(count);
  }
}

inline void matmul_int8(const Panels& weight, const std::byte* rounded, int64_t count,
                        const Output& out) {
  if (weight.layout.block() == kLongBlock) {
    multiply_blocks<kLongBlock>(weight, rounded, count, out);
  } else {
    multiply_blocks<kShortBlock>(weight, rounded, count, out);
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
