// Any packed matrix times float activations. Highway includes this once for each instruction set.
//
// A stretch of a panel is decoded to floats that fit the L1 cache, then multiplied with every
// input.
#if defined(TORCHSMASH_MATMUL_FLOAT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_MATMUL_FLOAT_INL_H
#undef TORCHSMASH_MATMUL_FLOAT_INL_H
#else
#define TORCHSMASH_MATMUL_FLOAT_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The values of one column of a panel, or one input's totals.
using PanelColumn = std::array<float, kPanelRows>;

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

template <typename Half>
HWY_INLINE void decode_halves(const std::byte* step, PanelColumn* out) {
  HWY_UNROLL(8) for (int column = 0; column < kStepColumns; ++column) {
    for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      const Floats values = load_halves<Half>(step + 2 * (column * kPanelRows + lane));
      hn::Store(values, kF32, out[column].data() + lane);
    }
  }
}

template <Cell Kind, bool Table>
HWY_INLINE void decode_codes(const std::byte* step, const Affine* groups, const float* table,
                             PanelColumn* out) {
  constexpr bool kNibbles = Kind == Cell::kNibble;
  const auto* quads = reinterpret_cast<const int32_t*>(step);
  for (int v = 0; v < kPanelVectors; ++v) {
    const Ints first = hn::Load(kI32, quads + kLanes * v);
    const Ints second =
        kNibbles ? hn::ShiftRight<4>(first) : hn::Load(kI32, quads + kPanelRows + kLanes * v);
    const Affine group = groups[v];
    HWY_UNROLL(8) for (int column = 0; column < kStepColumns; ++column) {
      const Ints codes = hn::And(hn::ShiftRightSame(column < 4 ? first : second, column % 4 * 8),
                                 hn::Set(kI32, kNibbles ? 15 : 255));
      const Floats level = Table ? look_up(table, codes) : hn::ConvertTo(kF32, codes);
      hn::Store(hn::MulAdd(level, group.scale, group.offset), kF32,
                out[column].data() + kLanes * v);
    }
  }
}

/// The lanes that are kept among the rows from `lane` on.
HWY_INLINE hn::Mask<decltype(kF32)> kept_lanes(uint32_t mask, int lane) {
  const uint64_t bits = mask >> lane;
  return hn::LoadMaskBits(kF32, reinterpret_cast<const uint8_t*>(&bits));
}

HWY_NOINLINE inline void apply_masks(const uint32_t* masks, int64_t columns, PanelColumn* decoded) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      float* const values = decoded[column].data() + lane;
      hn::Store(hn::IfThenElseZero(kept_lanes(masks[column], lane), hn::Load(kF32, values)), kF32,
                values);
    }
  }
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

/// One vector of a squeezed column, whose kept cells start at `cells`.
template <typename Stored>
HWY_INLINE Floats spread(const std::byte* cells, uint32_t mask, int lane) {
  cells += sizeof(Stored) * hwy::PopCount(mask & ((1U << lane) - 1));
  if constexpr (sizeof(Stored) == 4) {
    return expand(hn::LoadU(kF32, reinterpret_cast<const float*>(cells)), mask, lane);
  } else {
    return expand(load_halves<Stored>(cells), mask, lane);
  }
}

/// Adds `columns` decoded columns, times their activations, to the totals of `Inputs` inputs.
template <int Inputs>
HWY_INLINE void accumulate(const PanelColumn* decoded, int64_t columns, const float* x,
                           int64_t stride, PanelColumn* totals) {
  // Eight sums cover the latency of a fused multiply-add on two ports.
  constexpr int kVectors = std::min(kPanelVectors, 8 / Inputs);
  for (int lane = 0; lane < kPanelRows; lane += kVectors * kLanes) {
    Floats sums[Inputs][kVectors];
    HWY_UNROLL(4) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(8) for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = hn::Load(kF32, totals[i].data() + lane + kLanes * v);
      }
    }
    for (int64_t column = 0; column < columns; ++column) {
      HWY_UNROLL(4) for (int i = 0; i < Inputs; ++i) {
        const Floats activation = hn::Set(kF32, x[i * stride + column]);
        HWY_UNROLL(8) for (int v = 0; v < kVectors; ++v) {
          const Floats values = hn::Load(kF32, decoded[column].data() + lane + kLanes * v);
          sums[i][v] = hn::MulAdd(values, activation, sums[i][v]);
        }
      }
    }
    HWY_UNROLL(4) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(8) for (int v = 0; v < kVectors; ++v) {
        hn::Store(sums[i][v], kF32, totals[i].data() + lane + kLanes * v);
      }
    }
  }
}

HWY_NOINLINE inline void accumulate_all(const PanelColumn* decoded, int64_t columns, const float* x,
                                        int64_t stride, int64_t count, PanelColumn* totals) {
  int64_t i = 0;
  for (; i + 4 <= count; i += 4)
    accumulate<4>(decoded, columns, x + i * stride, stride, totals + i);
  for (; i < count; ++i) accumulate<1>(decoded, columns, x + i * stride, stride, totals + i);
}

constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kCapacity = 128;

/// A short stretch lets the loads of the next overlap its arithmetic; a long one saves reloading
/// the totals of many inputs.
constexpr int64_t stretch_for(int64_t inputs) { return inputs < 4 ? 32 : kCapacity; }

/// Adds one panel's products with `count` inputs to `totals`.
template <Cell Kind, bool Table>
void multiply_panel(const Panels& weight, int64_t panel, const float* x, int64_t count,
                    PanelColumn* totals) {
  const int64_t stretch = stretch_for(count);
  HWY_ALIGN PanelColumn decoded[kCapacity];
  int64_t filled = 0;

  const PanelLayout& layout = weight.layout;
  const GroupReader reader(weight, layout.center);
  const int64_t step_bytes = layout.step_bytes();
  const int64_t group_bytes = layout.padded_group() / kStepColumns * step_bytes;
  const std::byte* const cells = weight.data + panel * layout.panel_bytes();
  const uint32_t* masks = layout.masked ? weight.masks(panel) : nullptr;
  const auto flush = [&]() HWY_ATTR {
    if (masks != nullptr) {
      apply_masks(masks, filled, decoded);
      masks += filled;
    }
    accumulate_all(decoded, filled, x, layout.columns, count, totals);
    x += filled;
    filled = 0;
  };
  for (int64_t group = 0, groups = layout.groups(); group < groups; ++group) {
    Affine affine[kPanelVectors];
    if constexpr (Kind == Cell::kNibble || Kind == Cell::kByte) {
      for (int v = 0; v < kPanelVectors; ++v) {
        affine[v] = reader.read((panel * groups + group) * kPanelRows + kLanes * v);
      }
    }
    const std::byte* step = cells + group * group_bytes;
    for (int64_t left = layout.group_length(group); left > 0; left -= kStepColumns) {
      for (int64_t line = 0; line < step_bytes; line += 64) {
        hwy::Prefetch(step + kPrefetchBytes + line);
      }
      if constexpr (Kind == Cell::kFloat16) {
        decode_halves<hwy::float16_t>(step, decoded + filled);
      } else if constexpr (Kind == Cell::kBFloat16) {
        decode_halves<hwy::bfloat16_t>(step, decoded + filled);
      } else {
        decode_codes<Kind, Table>(step, affine, layout.table.data(), decoded + filled);
      }
      step += step_bytes;
      filled += std::min(left, kStepColumns);  // The next step overwrites any padding.
      if (filled + kStepColumns > stretch) flush();
    }
  }
  flush();
}

/// The same for squeezed floats.
template <typename Stored>
void multiply_squeezed(const Panels& weight, int64_t panel, const float* x, int64_t count,
                       PanelColumn* totals) {
  const int64_t columns = weight.layout.columns;
  const uint32_t* const masks = weight.masks(panel);
  const std::byte* cells = weight.data + sizeof(Stored) * weight.index()[panel];
  HWY_ALIGN PanelColumn decoded[kCapacity];
  for (int64_t first = 0; first < columns; first += stretch_for(count)) {
    const int64_t filled = std::min(stretch_for(count), columns - first);
    for (int64_t column = 0; column < filled; ++column) {
      const uint32_t mask = masks[first + column];
      hwy::Prefetch(cells + kPrefetchBytes);
      HWY_UNROLL(4) for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        hn::Store(spread<Stored>(cells, mask, lane), kF32, decoded[column].data() + lane);
      }
      cells += sizeof(Stored) * hwy::PopCount(mask);
    }
    accumulate_all(decoded, filled, x + first, columns, count, totals);
  }
}

inline auto panel_kernel(const PanelLayout& layout) {
  switch (layout.cell) {
    case Cell::kFloat32:
      return multiply_squeezed<float>;
    case Cell::kFloat16:
      return layout.masked ? multiply_squeezed<hwy::float16_t>
                           : multiply_panel<Cell::kFloat16, false>;
    case Cell::kBFloat16:
      return layout.masked ? multiply_squeezed<hwy::bfloat16_t>
                           : multiply_panel<Cell::kBFloat16, false>;
    case Cell::kByte:
      return multiply_panel<Cell::kByte, false>;
    case Cell::kNibble:
      break;
  }
  return layout.levels == Levels::kTable ? multiply_panel<Cell::kNibble, true>
                                         : multiply_panel<Cell::kNibble, false>;
}

inline void matmul_float(const Panels& weight, const float* x, int64_t count, const Output& out) {
  const PanelLayout& layout = weight.layout;
  const auto multiply = panel_kernel(layout);
  HWY_ALIGN PanelColumn totals[kInputsPerPass];
  const int64_t end = divide_up(out.rows.end, kPanelRows);
  for (int64_t first = 0; first < count; first += kInputsPerPass) {
    const int64_t inputs = std::min(kInputsPerPass, count - first);
    for (int64_t panel = out.rows.begin / kPanelRows; panel < end; ++panel) {
      std::fill_n(totals, inputs, PanelColumn{});
      multiply(weight, panel, x + first * layout.columns, inputs, totals);
      for (int64_t i = 0; i < inputs; ++i) {
        for (int lane = 0; lane < kPanelRows; lane += kLanes) {
          store_totals(hn::Load(kF32, totals[i].data() + lane), first + i,
                       panel * kPanelRows + lane, out);
        }
      }
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
