// Any packed matrix times float activations.
//
// One input takes each value as it is decoded. For more, a stretch of a panel is decoded to floats
// that fit the L1 cache, and then multiplied with every input.
#if defined(TORCHSMASH_MATMUL_FLOAT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_MATMUL_FLOAT_INL_H
#undef TORCHSMASH_MATMUL_FLOAT_INL_H
#else
#define TORCHSMASH_MATMUL_FLOAT_INL_H
#endif

#include <optional>

#include "kernels/cpu/decoders-inl.h"
#include "kernels/cpu/rows-inl.h"
#include "kernels/cpu/skipping-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

template <typename Decoder>
HWY_NOINLINE void stream_floats(const Panels& weight, const float* x, const Output& out) {
  // Four sums keep a fused multiply-add's latency below that of decoding.
  constexpr int kWays = std::max(1, 4 / kPanelVectors);
  const int64_t size = weight.layout.block();
  const int64_t blocks = weight.layout.blocks();
  const int64_t columns_in_turn = weight.layout.order == Order::kDense ? 16 : 32;
  const int64_t stretch = Decoder::kCopies == 1 ? blocks : divide_up(columns_in_turn, size);
  std::optional<Decoder> decoders[Decoder::kCopies];
  const auto add = [](Decoder& decoder, int64_t length, const float* inputs,
                      PanelColumn& totals) HWY_ATTR {
    Floats sums[kWays][kPanelVectors];
    HWY_UNROLL(4) for (auto& way : sums) {
      HWY_UNROLL(8) for (Floats& sum : way) sum = hn::Zero(kF32);
    }
    const auto take = [&](int way, int v, Floats values, Floats activations) HWY_ATTR {
      sums[way % kWays][v] = hn::MulAdd(values, activations, sums[way % kWays][v]);
    };
    if constexpr (requires { decoder.pair_up(length, inputs, take); }) {
      decoder.pair_up(length, inputs, take);
    } else {
      decoder.decode(length, [&](int64_t step, int column, int v, Floats values) HWY_ATTR {
        take(column, v, values, hn::Set(kF32, inputs[step + column]));
      });
    }
    HWY_UNROLL(8) for (int v = 0; v < kPanelVectors; ++v) {
      Floats total = hn::Load(kF32, &totals[kLanes * v]);
      HWY_UNROLL(4) for (const auto& way : sums) total = hn::Add(total, way[v]);
      hn::Store(total, kF32, &totals[kLanes * v]);
    }
  };
  for (auto& decoder : decoders) decoder.emplace(weight);
  sum_streams<Decoder::kCopies>(
      out, [&](int64_t panel, int64_t gap, int64_t count, PanelColumn* totals) HWY_ATTR {
        for (int64_t i = 0; i < count; ++i) decoders[i]->start(panel + i * gap);
        for (int64_t first = 0; first < blocks; first += stretch) {
          for (int64_t i = 0; i < count; ++i)
            add(*decoders[i], std::min(stretch, blocks - first), x + first * size, totals[i]);
        }
      });
}

/// The totals of several inputs for one panel. A kernel adds to them, or starts them from zero.
struct Totals {
  Rows<float> sums;
  bool is_first = true;
};

struct Nothing {
  void operator()(int64_t /*first*/, int64_t /*count*/) const {}
};

/// The products of decoded columns with the inputs.
struct FloatProduct {
  static constexpr int kVectors = 2;
  static constexpr int kMaxInputs = kTeam;
  static constexpr int64_t kColumns = 128;

  const PanelColumn* decoded;
  int64_t columns;
  int64_t stride;  ///< From one input to the next.

  /// The cells that are decoded next, which are fetched meanwhile.
  const std::byte* ahead = nullptr;
  const std::byte* ahead_end = nullptr;

  template <int Inputs>
  HWY_NOINLINE void add(const float* x, int64_t lane, Totals place) {
    Floats totals[Inputs][kVectors];
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v)
        totals[i][v] =
            place.is_first ? hn::Zero(kF32) : hn::LoadU(kF32, place.sums[i] + lane + kLanes * v);
    }
    const std::byte* next = ahead;
    for (int64_t step = 0; step < columns; step += 2) {
      if (next < ahead_end) prefetch_far(std::exchange(next, next + kLineBytes));
      HWY_UNROLL(2) for (int64_t column = step; column < step + 2; ++column) {
        HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
          const Floats activation = hn::Set(kF32, x[i * stride + column]);
          HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) {
            totals[i][v] = hn::MulAdd(hn::Load(kF32, &decoded[column][lane + kLanes * v]),
                                      activation, totals[i][v]);
          }
        }
      }
    }
    ahead = next;
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v)
        hn::StoreU(totals[i][v], kF32, place.sums[i] + lane + kLanes * v);
    }
  }

  /// Computes at least the given lanes of the panel, and calls `before(first, count)` ahead of each
  /// team of inputs.
  template <typename Before = Nothing>
  HWY_NOINLINE void add_all(const float* x, int64_t count, Range lanes, Totals totals,
                            const Before& before = {}) {
    constexpr int64_t kWidth = kVectors * kLanes;
    for_each_team<kMaxInputs>(count, [&]<int Inputs>(int64_t input) HWY_ATTR {
      before(input, Inputs);
      for (int64_t lane = lanes.begin / kWidth * kWidth; lane < lanes.end; lane += kWidth)
        add<Inputs>(x + input * stride, lane,
                    {{totals.sums[input], totals.sums.stride}, totals.is_first});
    });
  }
};

template <typename Decoder>
void multiply_decoded(const Panels& weight, const float* x, int64_t count, const Output& out) {
  const PanelLayout& layout = weight.layout;
  const int64_t size = layout.block();
  const int64_t blocks = layout.blocks();
  const int64_t stride = padded_row_floats(layout);
  HWY_ALIGN PanelColumn decoded[FloatProduct::kColumns];
  Decoder decoder(weight);
  HWY_ALIGN PanelColumn sums[kInputsPerPass];
  const int64_t stretch = FloatProduct::kColumns / size;
  for (auto [panel, end] = panels_of(out); panel < end; ++panel) {
    const PanelOutput output(out, panel);
    decoder.start(panel);
    for (int64_t first = 0; first < blocks; first += stretch) {
      const int64_t length = std::min(stretch, blocks - first);
      const std::byte* const before = decoder.cells();
      decode_into(decoder, length, decoded);
      const std::byte* const next = decoder.cells();
      FloatProduct product = {decoded, length * size, stride, next,
                              layout.is_by_column() ? next : next + (next - before)};
      const bool is_last = first + length == blocks;
      constexpr int64_t kAtOnce = round_up(kInputsPerStore, FloatProduct::kMaxInputs);
      for (int64_t input = 0; input < count; input += kAtOnce) {
        const int64_t some = std::min(kAtOnce, count - input);
        PanelColumn* const own = sums + (blocks <= stretch ? 0 : input);
        product.add_all(x + input * stride + first * size, some, output.lanes(),
                        {{own->data(), kPanelRows}, first == 0},
                        [&](int64_t i, int64_t team) HWY_ATTR {
                          if (is_last) output.prefetch(input + i, team);
                        });
        if (is_last) output.store(input, some, own);
      }
    }
  }
}

template <typename Stored>
void multiply_rows(const Panels& weight, const float* x, int64_t count, const Output& out) {
  if (count > 1) return multiply_decoded<FloatRows<Stored>>(weight, x, count, out);
  const int64_t row_bytes = weight.layout.row_bytes();
  const int64_t columns = weight.layout.padded_columns();
  constexpr int kRows = 8;
  for (auto [panel, end] = panels_of(out); panel < end; ++panel) {
    HWY_ALIGN PanelColumn totals;
    // Rows that lie apart make several streams, which memory serves faster than one.
    for (int64_t first = 0; first < kPanelRows / kRows; ++first) {
      const std::byte* const cells = weight.data + (panel * kPanelRows + first) * row_bytes;
      Floats sums[kRows];
      HWY_UNROLL(8) for (Floats& sum : sums) sum = hn::Zero(kF32);
      for (int64_t column = 0; column < columns; column += kLanes) {
        const Floats inputs = hn::LoadU(kF32, x + column);
        HWY_UNROLL(8) for (int i = 0; i < kRows; ++i) {
          const std::byte* const at =
              cells + i * (kPanelRows / kRows) * row_bytes + column * sizeof(Stored);
          hwy::Prefetch(at + kPanelRows * row_bytes);
          sums[i] = hn::MulAdd(load_floats<Stored>(at), inputs, sums[i]);
        }
      }
      HWY_UNROLL(8)
      for (int i = 0; i < kRows; ++i)
        totals[first + i * (kPanelRows / kRows)] = hn::ReduceSum(kF32, sums[i]);
    }
    PanelOutput(out, panel).store(0, 1, &totals);
  }
}

inline void matmul_float(const Panels& weight, const float* x, int64_t count, const Output& out) {
  const PanelLayout& layout = weight.layout;
  if (layout.is_by_row() && layout.row_bytes() > kMaxByRowBytes) {
    return with_float_type(layout.cell, [&]<typename Stored>() HWY_ATTR {
      multiply_rows<Stored>(weight, x, count, out);
    });
  }
  if (layout.is_by_row()) {
    return for_each_dense_panel(weight, out, [&](const Panels& panel, const Output& part) HWY_ATTR {
      matmul_float(panel, x, count, part);
    });
  }
  if (skips_columns(layout, false, count)) {
    return with_float_type(
        layout.cell, [&]<typename Stored>() HWY_ATTR { skip_floats<Stored>(weight, x, out); });
  }
  with_decoder(layout, [&]<typename Decoder>() HWY_ATTR {
    if (count == 1) return stream_floats<Decoder>(weight, x, out);
    multiply_decoded<Decoder>(weight, x, count, out);
  });
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
