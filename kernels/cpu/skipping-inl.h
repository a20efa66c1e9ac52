// Products of one input with a weight in `Order::kByColumn`, which read no column whose input is
// zero.
#if defined(TORCHSMASH_SKIPPING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_SKIPPING_INL_H
#undef TORCHSMASH_SKIPPING_INL_H
#else
#define TORCHSMASH_SKIPPING_INL_H
#endif

#include "kernels/cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The totals of many rows, so that a kernel reads a long piece of each column.
class Slab {
 public:
  static constexpr int64_t kPanels = 128;

  /// Calls `add(slab)` for slabs that cover the rows of `out`, and stores their totals.
  template <typename Add>
  static void for_each(const Output& out, const Add& add) {
    constexpr int64_t kLinePanels = 2 * kLineBytes / kPanelRows;
    const Range wanted = panels_of(out);
    const int64_t end = round_up(wanted.end, kLinePanels);
    Slab slab;
    for (slab.panel_ = wanted.begin / kLinePanels * kLinePanels; slab.panel_ < end;
         slab.panel_ += kPanels) {
      slab.panels_ = std::min(kPanels, end - slab.panel_);
      std::fill_n(slab.totals_, slab.panels_, PanelColumn{});
      const Range used = {std::max(slab.panel_, wanted.begin),
                          std::min(slab.panel_ + kPanels, wanted.end)};
      add(slab);
      for (int64_t p = used.begin; p < used.end; ++p)
        PanelOutput(out, p).store(0, 1, &slab.totals_[p - slab.panel_]);
    }
  }

  int64_t panel() const { return panel_; }
  int64_t rows() const { return panels_ * kPanelRows; }
  float* totals() { return totals_[0].data(); }

 private:
  Slab() = default;

  int64_t panel_ = 0;
  int64_t panels_ = 0;
  alignas(kLineBytes) PanelColumn totals_[kPanels];
};

/// Up to `Most` columns whose inputs are not zero.
template <typename Input, int Most>
struct ActiveColumns {
  std::array<const std::byte*, Most> cells = {};
  std::array<Input, Most> inputs = {};
  int count = 0;

  /// Without a branch, which would be mispredicted.
  HWY_INLINE void offer(const std::byte* column, Input input) {
    cells[count] = column;
    inputs[count] = input;
    count += input != 0 ? 1 : 0;
  }
};

inline Range share_of(int64_t count, const Output& out) {
  return {count * out.part / out.parts, count * (out.part + 1) / out.parts};
}

template <typename Stored>
void skip_floats(const Panels& weight, const float* x, const Output& out) {
  constexpr int kTogether = 8;
  constexpr int64_t kLineRows = kLineBytes / sizeof(Stored);
  const Range columns = share_of(weight.layout.columns, out);
  const int64_t column_bytes = weight.layout.column_bytes();
  Slab::for_each(out, [&](Slab& slab) HWY_ATTR {
    const std::byte* const first = weight.data + slab.panel() * kPanelRows * sizeof(Stored);
    int64_t column = columns.begin;
    const auto find = [&]() HWY_ATTR {
      ActiveColumns<float, kTogether> found;
      found.cells.fill(first);
      for (; column < columns.end && found.count < kTogether; ++column)
        found.offer(first + column * column_bytes, x[column]);
      return found;
    };
    for (auto active = find(), next = find(); active.count > 0; active = next, next = find()) {
      for (int64_t row = 0; row < slab.rows(); row += kLanes) {
        Floats total = hn::Load(kF32, slab.totals() + row);
        HWY_UNROLL(8) for (int i = 0; i < kTogether; ++i) {
          if (row % kLineRows == 0) prefetch_far(next.cells[i] + row * sizeof(Stored));
          total = hn::MulAdd(load_floats<Stored>(active.cells[i] + row * sizeof(Stored)),
                             hn::Set(kF32, active.inputs[i]), total);
        }
        hn::Store(total, kF32, slab.totals() + row);
      }
    }
  });
}

/// Makes quads of four columns' bytes. Vector i gets the bytes 4i to 4i + 3 of each 16.
HWY_INLINE void interleave_columns(const Bytes* in, Bytes* out) {
  HWY_UNROLL(2) for (int half = 0; half < 2; ++half) {
    const auto pair = [&](Bytes a, Bytes b) HWY_ATTR {
      return hn::BitCast(
          kI16, half == 0 ? hn::InterleaveLower(kU8, a, b) : hn::InterleaveUpper(kU8, a, b));
    };
    const auto low = pair(in[0], in[1]);
    const auto high = pair(in[2], in[3]);
    out[2 * half] = hn::BitCast(kU8, hn::InterleaveLower(kI16, low, high));
    out[2 * half + 1] = hn::BitCast(kU8, hn::InterleaveUpper(kI16, low, high));
  }
}

/// Adds the products of a block's active columns with one vector of their lines, from `offset` on.
template <int Bits, int Block>
HWY_INLINE void add_fields(const ActiveColumns<int8_t, Block>& active, int64_t offset,
                           Dot<dot_bits(Bits, false)>* sums) {
  for (int first = 0; first < active.count; first += 4) {
    Bytes columns[4];
    Bytes quads[4];
    HWY_UNROLL(4)
    for (int i = 0; i < 4; ++i) columns[i] = load_bytes(active.cells[first + i] + offset);
    interleave_columns(columns, quads);
    const SignedBytes four = broadcast_quad(&active.inputs[first]);
    HWY_UNROLL(4) for (int byte = 0; byte < 4; ++byte) {
      if constexpr (Bits == 8) {
        sums[byte].add(1, quads[byte], four);
      } else {
        sums[2 * byte].add(1, hn::And(quads[byte], hn::Set(kU8, 15)), four);
        sums[2 * byte + 1].add(1, hn::ShiftRight<4>(quads[byte]), four);
      }
    }
  }
}

template <int Bits, int Block>
void skip_codes(const Panels& weight, const RoundedBlock<Block>* x, const Output& out) {
  constexpr int kFields = 32 / Bits;
  const Range blocks = share_of(weight.layout.blocks(), out);
  const int64_t column_bytes = weight.layout.column_bytes();
  Slab::for_each(out, [&](Slab& slab) HWY_ATTR {
    const std::byte* const first = weight.data + slab.panel() * kPanelRows * Bits / 8;
    const auto find = [&](int64_t block) HWY_ATTR {
      ActiveColumns<int8_t, Block> found;
      for (int i = 0; i < Block && block < blocks.end; ++i)
        found.offer(first + (block * Block + i) * column_bytes, x[block].codes[i]);
      for (int i = found.count; i % 4 != 0; ++i) {  // They are taken four at a time.
        found.cells[i] = found.cells[0];
        found.inputs[i] = 0;
      }
      return found;
    };
    GroupReader groups(weight);
    groups.start(slab.panel(), blocks.begin);
    auto next = find(blocks.begin);
    for (int64_t block = blocks.begin; block < blocks.end; ++block, groups.next_block()) {
      const auto active = std::exchange(next, find(block + 1));

      for (int64_t line = 0; line < slab.rows() * Bits / 8; line += kLineBytes) {
        for (int i = 0; i < next.count; i += 4) {
          HWY_UNROLL(4) for (int j = 0; j < 4; ++j) hwy::Prefetch(next.cells[i + j] + line);
        }
        for (int row = 0; row < kFields * kLineLanes; row += kPanelRows)
          groups.prefetch(line * 8 / Bits + row, 1);
        for (int lane = 0; lane < kLineLanes; lane += kLanes) {
          Dot<dot_bits(Bits, false)> sums[kFields];
          HWY_UNROLL(8) for (auto& sum : sums) sum.start(&x[block].start);
          add_fields<Bits, Block>(active, line + 4 * lane, sums);
          HWY_UNROLL(8) for (int field = 0; field < kFields; ++field) {
            const int64_t row = line * 8 / Bits + field * kLineLanes + lane;
            Floats total = add_scaled(sums[field].total(), x[block], groups.scale(row),
                                      hn::Load(kF32, slab.totals() + row));
            if (groups.has_shifts())
              total = hn::MulAdd(groups.offset(row), hn::Set(kF32, x[block].sum), total);
            hn::Store(total, kF32, slab.totals() + row);
          }
        }
      }
    }
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
