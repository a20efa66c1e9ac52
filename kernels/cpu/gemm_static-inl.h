// The GEMM for statically quantized inputs. With one scale for all inputs and one for each row of
// the weight, a sum stays in an int32 register over all the columns.
#if defined(TORCHSMASH_GEMM_STATIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_GEMM_STATIC_INL_H
#undef TORCHSMASH_GEMM_STATIC_INL_H
#else
#define TORCHSMASH_GEMM_STATIC_INL_H
#endif

#include "kernels/cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// Whether the byte multiply gives saturating 16-bit sums of pairs, as on x86 without VNNI.
constexpr bool kSumsPairs = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

/// What is taken from each input code, since NEON multiplies signed bytes only by signed ones.
constexpr int kInputBias = HWY_ARCH_ARM ? 128 : 0;

/// Some rows of a weight, unpacked to signed bytes in scratch memory.
class StaticTile {
 public:
  /// The rows of a strip are multiplied together, by so many inputs.
  static constexpr int kStripVectors = HWY_MAX_BYTES >= 64 || HWY_ARCH_ARM_A64 ? 4 : 2;
  static constexpr int kTeam = kStripVectors == 4 && !kSumsPairs ? 6 : 4;

  StaticTile(const PanelLayout& layout, std::byte* memory)
      : capacity_(static_tile_quads(layout)),
        head_(reinterpret_cast<Head*>(memory)),
        cells_(reinterpret_cast<int8_t*>(memory + sizeof(Head))),
        places_(reinterpret_cast<int64_t*>(cells_ + capacity_ * 4 * kStaticTileRows)),
        sums_two_quads_(kSumsPairs && layout.center <= 32) {}

  /// Unpacks the rows from `first` on, which must be a multiple of the lanes, as far as `out` has
  /// them.
  void fill(const Panels& weight, const StaticInputs& inputs, int64_t first, const Output& out) {
    const PanelLayout& layout = weight.layout;
    const int64_t end = std::min(first + kStaticTileRows, out.rows.end);
    head_->rows = {std::max(first, out.rows.begin), end};
    head_->first = first;
    head_->vectors = divide_up(end - first, kLanes);
    head_->quads = divide_up(layout.columns, 4);
    for (int64_t quad = 0; quad < head_->quads; ++quad)
      places_[quad] = inputs.quads == nullptr ? 4 * quad : inputs.quads[quad];
    with_code_type(layout, [&]<int Bits, int Block>() HWY_ATTR {
      for (int64_t v = 0; v < head_->vectors; ++v) unpack<Bits, Block>(weight, inputs, v);
    });
    if (const float* scales = out.epilogue.scales) {
      for (int64_t row = head_->rows.begin; row < end; ++row)
        head_->scales[row - first] *= scales[row - out.rows.begin];
    }
    if (kSumsPairs && layout.center > 64) split_large_pairs();
    if (!sums_two_quads_ || head_->quads % 2 == 0) return;
    for (int64_t v = 0; v < head_->vectors; ++v)
      hn::Store(hn::Zero(kI8), kI8, cell(v, head_->quads));
    places_[head_->quads++] = places_[0];
  }

  /// Spreads the fetching of later rows over the arithmetic: `step` bytes for each quad.
  struct Fetch {
    const std::byte* next;
    int64_t step;
  };

  /// Computes the tile's outputs for at most `kStaticBatch` inputs, from `input` on.
  void multiply(const uint8_t* const* x, int64_t input, int64_t count, const Output& out,
                Fetch& fetch) const {
    HWY_ALIGN float sums[kStaticBatch * kStaticTileRows];
    Output part = out.narrowed(head_->rows, input);
    for (int64_t v = 0; v < head_->vectors; v += kStripVectors) {
      with_count<kStripVectors>(head_->vectors - v, [&]<int Vectors>() HWY_ATTR {
        if constexpr (kSumsPairs) {
          if (sums_two_quads_) return multiply_strip<Vectors, 2>(x, count, v, sums, fetch);
        }
        multiply_strip<Vectors, 1>(x, count, v, sums, fetch);
      });
    }
    const int64_t skipped = head_->rows.begin - head_->first;
    part.epilogue.scales = head_->scales + skipped;
    finish_sums({sums + skipped, kStaticTileRows}, count, part);
  }

 private:
  struct alignas(kLineBytes) Head {
    int32_t starts[kStaticTileRows];  ///< What makes up for the inputs' zero point.
    float scales[kStaticTileRows];
    Range rows;
    int64_t first;
    int64_t vectors;
    int64_t quads;
  };
  static_assert(sizeof(Head) == kStaticTileHeadBytes);
  static constexpr int64_t kQuadBytes = int64_t{4} * kLanes * kStripVectors;

  HWY_INLINE int8_t* cell(int64_t vector, int64_t quad) const {
    return cells_ + (vector / kStripVectors * capacity_ + quad) * kQuadBytes +
           vector % kStripVectors * 4 * kLanes;
  }

  template <int Bits, int Block>
  HWY_NOINLINE void unpack(const Panels& weight, const StaticInputs& inputs, int64_t v) const {
    const PanelLayout& layout = weight.layout;
    const int64_t row = head_->first + v * kLanes;
    const std::byte* words =
        weight.data + row / kPanelRows * layout.panel_bytes() + row % kPanelRows * 4;
    const Bytes center = hn::Set(kU8, layout.center);
    Ints total = hn::Zero(kI32);  // The codes in the padding are zero.
    int8_t* to = cell(v, 0);
    for (int64_t left = layout.blocks(); left > 0; --left, words += int64_t{4} * Bits * Block) {
      HWY_UNROLL(8) for (int quad = 0; quad < Block / 4; ++quad, to += kQuadBytes) {
        const Bytes codes = load_quad<Bits>(words, quad);
        total = hn::Add(total, hn::BitCast(kI32, hn::SumsOf4(codes)));
        hn::Store(hn::BitCast(kI8, hn::Sub(codes, center)), kI8, to);
      }
    }
    if (const int64_t left = layout.columns % 4; left > 0) {
      int8_t* const last = cell(v, layout.columns / 4);
      const SignedBytes real = hn::BitCast(kI8, hn::Set(kI32, (1 << (8 * left)) - 1));
      hn::Store(hn::And(hn::Load(kI8, last), real), kI8, last);
    }
    total = hn::Sub(total, hn::Set(kI32, static_cast<int32_t>(layout.center * layout.columns)));
    hn::Store(hn::Mul(total, hn::Set(kI32, kInputBias - inputs.zero_point)), kI32,
              head_->starts + v * kLanes);
    GroupReader groups(weight);
    groups.start(row / kPanelRows);
    hn::Store(hn::Mul(groups.scale(row % kPanelRows), all(inputs.step)), kF32,
              head_->scales + v * kLanes);
  }

  /// Two levels that add up to more than 128 could saturate their 16-bit sum. A quad that has such
  /// a pair is replaced by its two halves. Few have one, as large weights are rare.
  void split_large_pairs() const {
    for (int64_t quad = 0, count = head_->quads; quad < count; ++quad) {
      auto largest = hn::Zero(kI16);
      for (int64_t v = 0; v < head_->vectors; ++v) {
        const SignedBytes levels = hn::Load(kI8, cell(v, quad));
        largest =
            hn::Max(largest, hn::Abs(hn::SatWidenMulPairwiseAdd(kI16, hn::Set(kU8, 1), levels)));
      }
      if (hn::AllFalse(kI16, hn::Gt(largest, hn::Set(kI16, 128)))) continue;
      for (int64_t v = 0; v < head_->vectors; ++v) {
        const SignedBytes levels = hn::Load(kI8, cell(v, quad));
        const SignedBytes half = hn::ShiftRight<1>(levels);
        hn::Store(half, kI8, cell(v, quad));
        hn::Store(hn::Sub(levels, half), kI8, cell(v, head_->quads));
      }
      places_[head_->quads++] = places_[quad];
    }
  }

  /// Adds the products of `Quads` quads. Two fit one 16-bit sum if their levels have 6 bits.
  template <int Quads>
  HWY_INLINE static Ints add_products(const SignedBytes (&x)[Quads],
                                      const SignedBytes (&levels)[Quads], Ints sum) {
    if constexpr (kSumsPairs) {
      auto pairs = hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, x[0]), levels[0]);
      if constexpr (Quads == 2)
        pairs = hn::Add(pairs, hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, x[1]), levels[1]));
      sum = hn::Add(sum, hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(kI16, 1)));
    } else if constexpr (kInputBias != 0) {
      sum = hn::SumOfMulQuadAccumulate(kI32, hn::Xor(x[0], hn::Set(kI8, -128)), levels[0], sum);
    } else {
      sum = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kU8, x[0]), levels[0], sum);
    }
    pin(sum);
    return sum;
  }

  template <int Vectors, int Quads, int Inputs>
  HWY_INLINE void multiply_team(const uint8_t* const* x, int64_t vector, float* to,
                                Fetch& fetch) const {
    Ints sums[Inputs][Vectors];
    const int8_t* inputs[Inputs];
    each<Inputs>([&](int i) HWY_ATTR {
      inputs[i] = reinterpret_cast<const int8_t*>(x[i]);
      each<Vectors>([&](int v) HWY_ATTR {
        sums[i][v] = hn::Load(kI32, head_->starts + (vector + v) * kLanes);
      });
    });
    const int8_t* cells = cell(vector, 0);
    const std::byte* next = fetch.next;
    const int64_t step = Quads * fetch.step;
    const int64_t* place = places_;
    const int64_t* const end = place + head_->quads;
    HWY_UNROLL(1) do {
      prefetch_far(next);
      SignedBytes levels[Vectors][Quads];
      HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
        HWY_UNROLL(2) for (int q = 0; q < Quads; ++q) {
          levels[v][q] = hn::Load(kI8, cells + q * kQuadBytes + 4 * kLanes * v);
        }
      }
      HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
        SignedBytes codes[Quads];
        HWY_UNROLL(2)
        for (int q = 0; q < Quads; ++q) codes[q] = broadcast_quad(inputs[i] + place[q]);
        HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
          sums[i][v] = add_products(codes, levels[v], sums[i][v]);
        }
      }
      next += step;
      cells += Quads * kQuadBytes;
      place += Quads;
    }
    while (place != end);
    fetch.next = next;
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
        hn::Store(hn::ConvertTo(kF32, sums[i][v]), kF32,
                  to + i * kStaticTileRows + (vector + v) * kLanes);
      }
    }
  }

  template <int Vectors, int Quads>
  HWY_NOINLINE HWY_FLATTEN void multiply_strip(const uint8_t* const* x, int64_t count,
                                               int64_t vector, float* sums, Fetch& fetch) const {
    for (; count >= kTeam; count -= kTeam, x += kTeam, sums += kTeam * kStaticTileRows)
      multiply_team<Vectors, Quads, kTeam>(x, vector, sums, fetch);
    if (count == 0) return;
    with_count<kTeam - 1>(count, [&]<int Inputs>() HWY_ATTR {
      multiply_team<Vectors, Quads, Inputs>(x, vector, sums, fetch);
    });
  }

  int64_t capacity_;  ///< In quads.
  Head* head_;
  int8_t* cells_;    ///< [strip][quad][vector]
  int64_t* places_;  ///< Where each quad's inputs are, counted from the start of an input.
  bool sums_two_quads_;
};

/// Unpacks as many tiles as `scratch` holds, and takes all inputs through those, a batch at a time.
/// So a small weight writes its outputs in the order of their addresses.
inline void matmul_static(const Panels& weight, const StaticInputs& inputs, const Output& out,
                          std::span<std::byte> scratch) {
  const PanelLayout& layout = weight.layout;
  const int64_t tile_bytes = static_tile_bytes(layout);
  const int64_t teams = divide_up(inputs.count, StaticTile::kTeam);
  const int64_t strip_bytes = int64_t{StaticTile::kStripVectors} * kLanes * layout.bits / 2;
  for (int64_t first = out.rows.begin / kLanes * kLanes; first < out.rows.end;) {
    const int64_t tiles = std::min(std::ssize(scratch) / tile_bytes,
                                   divide_up(out.rows.end - first, kStaticTileRows));
    for (int64_t i = 0; i < tiles; ++i, first += kStaticTileRows)
      StaticTile(layout, scratch.data() + i * tile_bytes).fill(weight, inputs, first, out);
    StaticTile::Fetch fetch = {weight.data, 0};
    if (first < out.rows.end) {
      fetch = {weight.data + first / kPanelRows * layout.panel_bytes(),
               std::min(kLineBytes, divide_up(strip_bytes, teams))};
    }
    for (int64_t input = 0; input < inputs.count; input += kStaticBatch) {
      const int64_t count = std::min(kStaticBatch, inputs.count - input);
      const uint8_t* x[kStaticBatch];
      for (int64_t i = 0; i < count; ++i) {
        x[i] = inputs.x +
               (inputs.starts == nullptr ? (input + i) * inputs.stride : inputs.starts[input + i]);
      }
      for (int64_t i = 0; i < tiles; ++i)
        StaticTile(layout, scratch.data() + i * tile_bytes).multiply(x, input, count, out, fetch);
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
