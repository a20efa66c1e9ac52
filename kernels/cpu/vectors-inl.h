// What all kernels share. Highway includes each *-inl.h once for each instruction set.
#if defined(TORCHSMASH_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_VECTORS_INL_H
#undef TORCHSMASH_VECTORS_INL_H
#else
#define TORCHSMASH_VECTORS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/streaming.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kF32;
constexpr hn::Repartition<int32_t, decltype(kF32)> kI32;
constexpr hn::Repartition<int16_t, decltype(kF32)> kI16;
constexpr hn::Repartition<int8_t, decltype(kF32)> kI8;
constexpr hn::Repartition<uint8_t, decltype(kF32)> kU8;
using Floats = hn::Vec<decltype(kF32)>;
using Ints = hn::Vec<decltype(kI32)>;
using Shorts = hn::Vec<decltype(kI16)>;
using Bytes = hn::Vec<decltype(kU8)>;
using SignedBytes = hn::Vec<decltype(kI8)>;

constexpr int kLanes = hn::MaxLanes(kF32);
constexpr int kPanelVectors = kPanelRows / kLanes;

/// The inputs whose sums, of two vectors each, the registers hold together.
constexpr int kTeam = HWY_MAX_BYTES >= 64 ? 8 : 6;

/// The values of one column of a panel, or one input's totals.
using PanelColumn = std::array<float, kPanelRows>;

/// Stops the compiler from regrouping a chain of additions, which would spill registers.
template <typename Vector>
HWY_INLINE void pin([[maybe_unused]] Vector& vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#endif
}

/// Stops the compiler from starting later loads before `vector` is computed. A loop that fills all
/// 16 registers of AVX2 would have to spill for them.
template <typename Vector>
HWY_INLINE void fence([[maybe_unused]] Vector& vector) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+x"(vector.raw));
#endif
}

/// Saturates four vectors to the lanes of `bytes`, in order.
template <typename Tag, typename Vector>
HWY_INLINE auto narrow_four(Tag bytes, Vector a, Vector b, Vector c, Vector d) {
  const hn::Repartition<int16_t, Tag> shorts;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // x86 packs within blocks of 16 bytes. One shuffle at the end undoes that for all three packs.
  const hn::Repartition<int32_t, Tag> ints;
  constexpr int kBlocks = hn::MaxLanes(ints) / 4;
  static constexpr auto kOrder = [] {
    std::array<int32_t, hn::MaxLanes(hn::Repartition<int32_t, Tag>())> order = {};
    for (int i = 0; i < 4 * kBlocks; ++i) order[i] = i % kBlocks * 4 + i / kBlocks;
    return order;
  }();
  const auto mixed = hn::ReorderDemote2To(bytes, hn::ReorderDemote2To(shorts, a, b),
                                          hn::ReorderDemote2To(shorts, c, d));
  return hn::BitCast(bytes, hn::TableLookupLanes(hn::BitCast(ints, mixed),
                                                 hn::SetTableIndices(ints, kOrder.data())));
#else
  return hn::OrderedDemote2To(bytes, hn::OrderedDemote2To(shorts, a, b),
                              hn::OrderedDemote2To(shorts, c, d));
#endif
}

template <typename Stored>
HWY_INLINE Floats load_floats(const std::byte* from) {
  const hn::Rebind<Stored, decltype(kF32)> stored;
  const auto cells = hn::LoadU(stored, reinterpret_cast<const Stored*>(from));
  if constexpr (sizeof(Stored) == 4) {
    return cells;
  } else {
    return hn::PromoteTo(kF32, cells);
  }
}

HWY_INLINE Bytes load_bytes(const std::byte* from) {
  return hn::Load(kU8, reinterpret_cast<const uint8_t*>(from));
}

/// Calls `visit.operator()<Stored>()` with the type of a layout's floats.
template <typename Visit>
void with_float_type(Cell cell, const Visit& visit) {
  if (cell == Cell::kFloat16) return visit.template operator()<hwy::float16_t>();
  if (cell == Cell::kBFloat16) return visit.template operator()<hwy::bfloat16_t>();
  visit.template operator()<float>();
}

/// Asks for a line to be brought into the L2 cache. The address need not be valid.
HWY_INLINE void prefetch_far(const std::byte* line) { __builtin_prefetch(line, 0, 2); }

/// The same for several lines, and the L1 cache.
HWY_INLINE void prefetch_near(const std::byte* first, int64_t bytes) {
  HWY_UNROLL(16)
  for (int64_t line = 0; line < bytes; line += kLineBytes) hwy::Prefetch(first + line);
}

/// Asks for the lines that a kernel which streams its weight will read soon after these.
HWY_INLINE void prefetch_stream(const std::byte* cells, int64_t bytes) {
  const std::byte* const first = cells + kStreaming.ahead_bytes;
  if (kStreaming.into_l1) return prefetch_near(first, bytes);
  HWY_UNROLL(16)
  for (int64_t line = 0; line < bytes; line += kLineBytes) prefetch_far(first + line);
}

/// Walks the scales and shifts of a panel, a block at a time.
class GroupReader {
 public:
  explicit GroupReader(const Panels& weight)
      : layout_(&weight.layout),
        scales_(weight.scales()),
        shifts_(weight.layout.has_shifts() ? weight.shifts() : nullptr),
        stride_(weight.layout.scale_stride()),
        panel_stride_(weight.layout.scale_index(kPanelRows)),
        blocks_per_group_(weight.layout.padded_group() / weight.layout.block()),
        float32_(weight.layout.float32_scales) {}

  HWY_INLINE void start(int64_t panel, int64_t block = 0) {
    index_ = panel * panel_stride_ + block / blocks_per_group_ * stride_;
    left_ = blocks_per_group_ - block % blocks_per_group_;
  }

  HWY_INLINE void next_block() {
    if (--left_ > 0) return;
    left_ = blocks_per_group_;
    index_ += stride_;
  }

  /// Asks for the scales and shifts that `row` has so many groups on.
  HWY_INLINE void prefetch(int64_t row, int64_t groups) const {
    const int64_t ahead = (float32_ ? 4 : 2) * (index_ + row + groups * stride_);
    hwy::Prefetch(scales_ + ahead);
    if (has_shifts()) hwy::Prefetch(shifts_ + ahead);
  }

  /// What to add to a row, to read that of the panel so many further on.
  HWY_INLINE int64_t skip(int64_t panels) const { return panels * panel_stride_; }

  HWY_INLINE bool has_shifts() const { return shifts_ != nullptr; }

  /// These take a row counted from the start of the panel.
  HWY_INLINE Floats scale(int64_t row) const { return load(scales_, row); }
  HWY_INLINE Floats shift(int64_t row) const { return load(shifts_, row); }

  /// A value is `scale * code + offset`. Needs `has_shifts()`.
  HWY_INLINE Floats offset(int64_t row) const {
    return layout_->levels == Levels::kOffset ? shift(row)
                                              : hn::Neg(hn::Mul(scale(row), shift(row)));
  }

  HWY_INLINE Ints code_of_zero(int64_t row) const {
    return has_shifts() ? hn::ConvertInRangeTo(kI32, shift(row)) : hn::Set(kI32, layout_->center);
  }

 private:
  HWY_INLINE Floats load(const std::byte* array, int64_t row) const {
    if (HWY_LIKELY(!float32_)) return load_floats<hwy::float16_t>(array + 2 * (index_ + row));
    return load_floats<float>(array + 4 * (index_ + row));
  }

  const PanelLayout* layout_;
  const std::byte* scales_;
  const std::byte* shifts_;
  int64_t stride_;
  int64_t panel_stride_;
  int64_t blocks_per_group_;
  bool float32_;
  int64_t index_ = 0;
  int64_t left_ = 0;
};

/// Calls `visit(load, store)` for each vector of `size` floats. Both take the start of an array,
/// and keep within its end; `load` gives zeros beyond it.
template <typename Visit>
HWY_INLINE void for_each_vector(int64_t size, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    visit([i](const float* x) HWY_ATTR { return hn::LoadU(kF32, x + i); },
          [i](Floats values, float* y) HWY_ATTR { hn::StoreU(values, kF32, y + i); });
  }
  if (i == size) return;
  visit([=](const float* x) HWY_ATTR { return hn::LoadN(kF32, x + i, size - i); },
        [=](Floats values, float* y) HWY_ATTR { hn::StoreN(values, kF32, y + i, size - i); });
}

/// Returns the sum of each vector's lanes, in the lane of its index.
template <int Count>
HWY_INLINE Floats lane_totals(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const Floats low = lane_totals<Count / 2>(vectors);
    const Floats high = lane_totals<Count / 2>(vectors + Count / 2);
    return hn::Add(hn::ConcatEven(kF32, high, low), hn::ConcatOdd(kF32, high, low));
  }
}

/// Calls `visit.operator()<count>()`, for a count from 1 to `Most`.
template <int Most, typename Visit>
HWY_INLINE void with_count(int64_t count, const Visit& visit) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, visit);
  }
  visit.template operator()<Most>();
}

/// Splits `count` inputs into the fewest teams of at most `Most`, whose sizes differ by one at
/// most, and calls `visit.operator()<size>(first)` for each.
template <int Most, typename Visit>
HWY_INLINE void for_each_team(int64_t count, const Visit& visit) {
  const int64_t teams = divide_up(count, Most);
  const int64_t small = count / teams;
  const int64_t large_teams = count % teams;
  for (int64_t team = 0, first = 0; team < teams; ++team) {
    const int64_t size = small + (team < large_teams ? 1 : 0);
    with_count<Most>(size, [&]<int Size>() HWY_ATTR { visit.template operator()<Size>(first); });
    first += size;
  }
}

HWY_INLINE float dot_product(const float* a, const float* b, int64_t size) {
  Floats sums = hn::Zero(kF32);
  for_each_vector(
      size, [&](auto load, auto /*store*/) HWY_ATTR { sums = hn::MulAdd(load(a), load(b), sums); });
  return hn::ReduceSum(kF32, sums);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
