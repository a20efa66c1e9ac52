// The form in which the static GEMM reads a weight.
#if defined(TORCHSMASH_STATIC_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_STATIC_TILE_INL_H
#undef TORCHSMASH_STATIC_TILE_INL_H
#else
#define TORCHSMASH_STATIC_TILE_INL_H
#endif

#include "kernels/cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// What is taken from each input code, since NEON multiplies signed bytes only by signed ones.
constexpr int kInputBias = HWY_ARCH_ARM ? 128 : 0;

/// Some rows of a weight, unpacked to signed bytes in scratch memory.
///
/// Where `kSumsPairs`, levels of up to 7 bits come in runs of quads, whose products are summed in
/// 16 bits and widened once. If the magnitudes of a run's levels add up to at most 257, all sums
/// that the codes could give span at most 65,535. The sum starts from a number that puts them in
/// range.
class StaticTile {
 public:
  /// The rows of a strip are multiplied together.
  static constexpr int kStripVectors = HWY_MAX_BYTES >= 64 || HWY_ARCH_ARM_A64 ? 4 : 2;
  static constexpr int64_t kQuadBytes = int64_t{4} * kLanes * kStripVectors;

  struct alignas(kLineBytes) Head {
    int32_t starts[kStaticTileRows];  ///< What makes up for the zero point and the runs' starts.
    float scales[kStaticTileRows];
    Range rows;
    int64_t first;
    int64_t vectors;
    int64_t quads;  ///< Even if there are runs, as are their lengths.
  };
  static_assert(sizeof(Head) == kStaticTileHeadBytes);

  /// `capacity` is `static_tile_quads(layout)`, which takes several divisions.
  StaticTile(const PanelLayout& layout, int64_t capacity, std::byte* memory)
      : capacity_(capacity),
        head_(reinterpret_cast<Head*>(memory)),
        cells_(reinterpret_cast<int8_t*>(memory + sizeof(Head))),
        places_(reinterpret_cast<int64_t*>(cells_ + capacity_ * 4 * kStaticTileRows)),
        has_runs_(kSumsPairs && layout.center <= 64) {}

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
    with_code_type(layout,
                   [&]<int Bits, int Block>() HWY_ATTR { unpack<Bits, Block>(weight, inputs); });
    if (const float* scales = out.epilogue.scales) {
      for (int64_t row = head_->rows.begin; row < end; ++row)
        head_->scales[row - first] *= scales[row - out.rows.begin];
    }
    if (kSumsPairs && layout.center > 64) split_large_pairs();
    if (!has_runs_) return;
    if (head_->quads % 2 != 0) {
      for (int64_t v = 0; v < head_->vectors; ++v)
        hn::Store(hn::Zero(kI8), kI8, cell(v, head_->quads));
      places_[head_->quads++] = places_[0];
    }
    for (int64_t v = 0; v < head_->vectors; v += kStripVectors) {
      with_count<kStripVectors>(head_->vectors - v, [&]<int Vectors>() HWY_ATTR {
        find_runs<Vectors>(v, std::min(64, 256 / layout.center), inputs.zero_point);
      });
    }
  }

  const Head& head() const { return *head_; }
  bool has_runs() const { return has_runs_; }

  /// Where each quad's inputs are, counted from the start of an input.
  const int64_t* places() const { return places_; }

  HWY_INLINE int8_t* cell(int64_t vector, int64_t quad) const {
    return cells_ + (vector / kStripVectors * capacity_ + quad) * kQuadBytes +
           vector % kStripVectors * 4 * kLanes;
  }

  /// The runs of a vector's strip. They take the room that wider levels need for split quads.
  int8_t* run_starts(int64_t vector) const { return cell(vector, capacity_ / 2); }
  uint8_t* run_lengths(int64_t vector) const {
    return reinterpret_cast<uint8_t*>(places_ + capacity_ / 2) + vector / kStripVectors * capacity_;
  }

 private:
  template <int Bits, int Block>
  HWY_NOINLINE void unpack(const Panels& weight, const StaticInputs& inputs) const {
    const int64_t panel_bytes = weight.layout.panel_bytes();
    GroupReader groups(weight);
    for (int64_t v = 0; v < head_->vectors; ++v) {
      const int64_t row = head_->first + v * kLanes;
      unpack_vector<Bits, Block>(
          weight.layout, weight.data + row / kPanelRows * panel_bytes + row % kPanelRows * 4,
          inputs.zero_point, v);
      groups.start(row / kPanelRows);
      hn::Store(hn::Mul(groups.scale(row % kPanelRows), all(inputs.step)), kF32,
                head_->scales + v * kLanes);
    }
  }

  template <int Bits, int Block>
  HWY_INLINE void unpack_vector(const PanelLayout& layout, const std::byte* words, int zero_point,
                                int64_t v) const {
    const Bytes center = hn::Set(kU8, layout.center);
    Ints total = hn::Zero(kI32);  // The codes in the padding are zero.
    int8_t* to = cell(v, 0);
    for (int64_t left = divide_up(layout.columns, Block); left > 0;
         --left, words += int64_t{4} * Bits * Block) {
      HWY_UNROLL(8) for (int quad = 0; quad < Block / 4; ++quad, to += kQuadBytes) {
        const Bytes codes = load_quad<Bits>(words, quad);
        if (!kSumsPairs || Bits > 7) total = hn::Add(total, hn::BitCast(kI32, hn::SumsOf4(codes)));
        hn::Store(hn::BitCast(kI8, hn::Sub(codes, center)), kI8, to);
      }
    }
    if (const int64_t left = layout.columns % 4; left > 0) {
      int8_t* const last = cell(v, layout.columns / 4);
      const SignedBytes real = hn::BitCast(kI8, hn::Set(kI32, (1 << (8 * left)) - 1));
      hn::Store(hn::And(hn::Load(kI8, last), real), kI8, last);
    }
    total = hn::Sub(total, hn::Set(kI32, static_cast<int32_t>(layout.center * layout.columns)));
    hn::Store(hn::Mul(total, hn::Set(kI32, kInputBias - zero_point)), kI32,
              head_->starts + v * kLanes);
  }

  /// Two levels that add up to more than 128 could saturate their 16-bit sum. A quad that has such
  /// a pair is replaced by its two halves. In a long row, few have one.
  void split_large_pairs() const {
    for (int64_t quad = 0, count = head_->quads; quad < count; ++quad) {
      auto largest = hn::Zero(kI16);
      for (int64_t v = 0; v < head_->vectors; ++v) {
        const SignedBytes levels = hn::Load(kI8, cell(v, quad));
        largest = hn::Max(largest, hn::Abs(pair_products(hn::Set(kU8, 1), levels)));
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

  /// Nearly all runs of the `usual` length fit. Twice as long ones are tried until one does not, so
  /// that most runs of a strip are equally long, and the ends of their loops can be predicted.
  template <int Vectors>
  HWY_NOINLINE void find_runs(int64_t vector, int64_t usual, int zero_point) const {
    const Shorts zero = hn::Set(kI16, static_cast<int16_t>(zero_point));
    Ints totals[Vectors];
    each<Vectors>([&](int v) HWY_ATTR { totals[v] = hn::Zero(kI32); });
    uint8_t* length_of = run_lengths(vector);
    int8_t* start = run_starts(vector);
    const int8_t* first = cell(vector, 0);
    int64_t longest = 2 * usual;
    for (int64_t left = head_->quads, length = std::min(longest, left); left > 0;) {
      Shorts sums[Vectors];
      Shorts sizes[Vectors];
      each<Vectors>([&](int v) HWY_ATTR { sums[v] = sizes[v] = hn::Zero(kI16); });
      HWY_UNROLL(2) for (int64_t quad = 0; quad < length; ++quad) {
        each<Vectors>([&](int v) HWY_ATTR {
          const SignedBytes levels = hn::Load(kI8, first + quad * kQuadBytes + 4 * kLanes * v);
          sums[v] = hn::Add(sums[v], pair_products(hn::Set(kU8, 1), levels));
          sizes[v] =
              hn::Add(sizes[v], pair_products(hn::BitCast(kU8, hn::Abs(levels)), hn::Set(kI8, 1)));
        });
      }
      Shorts largest = sizes[0];
      each<Vectors>([&](int v) HWY_ATTR { largest = hn::Max(largest, sizes[v]); });
      if (!hn::AllFalse(kI16, hn::Gt(largest, hn::Set(kI16, 257)))) {
        length = length * 3 / 8 * 2;
        longest = std::max(usual, length);
        continue;
      }
      each<Vectors>([&](int v) HWY_ATTR {
        const Shorts negatives = hn::ShiftRight<1>(hn::Sub(sizes[v], sums[v]));
        const Shorts offset = hn::MulAdd(negatives, hn::Set(kI16, 255), hn::Set(kI16, -32768));
        hn::Store(hn::BitCast(kI8, offset), kI8, start + 4 * kLanes * v);
        const Ints shift = hn::WidenMulPairwiseAdd(kI32, sums[v], zero);
        totals[v] = hn::Sub(totals[v], hn::Add(widened(offset), shift));
      });
      *length_of++ = static_cast<uint8_t>(length);
      start += kQuadBytes;
      first += length * kQuadBytes;
      left -= length;
      length = std::min(longest, left);
    }
    each<Vectors>(
        [&](int v) HWY_ATTR { hn::Store(totals[v], kI32, head_->starts + (vector + v) * kLanes); });
  }

  int64_t capacity_;  ///< In quads.
  Head* head_;
  int8_t* cells_;  ///< [strip][quad][vector]
  int64_t* places_;
  bool has_runs_;
};

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
