// What the int8 and float kernels share. Highway includes this once for each instruction set.
#if defined(TORCHSMASH_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_VECTORS_INL_H
#undef TORCHSMASH_VECTORS_INL_H
#else
#define TORCHSMASH_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/matmul.h"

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
using Bytes = hn::Vec<decltype(kU8)>;

constexpr int kLanes = hn::MaxLanes(kF32);
constexpr int kPanelVectors = kPanelRows / kLanes;

template <typename Half>
HWY_INLINE Floats load_halves(const std::byte* from) {
  const hn::Rebind<Half, decltype(kF32)> halves;
  return hn::PromoteTo(kF32, hn::LoadU(halves, reinterpret_cast<const Half*>(from)));
}

/// A group's values for one vector of rows are `scale * level + offset`.
struct Affine {
  Floats scale;
  Floats offset;
};

/// Reads scales and shifts, with all that does not change taken out of the inner loops.
class GroupReader {
 public:
  /// `center` is the code of zero where the layout has no shifts.
  GroupReader(const Panels& weight, float center)
      : scales_(weight.scales()),
        shifts_(weight.layout.has_shifts() ? weight.shifts() : nullptr),
        center_(center),
        float32_(weight.layout.float32_scales),
        offsets_(weight.layout.levels == Levels::kOffset) {}

  HWY_INLINE Affine read(int64_t index) const {
    const Floats scale = load(scales_, index);
    if (HWY_LIKELY(shifts_ == nullptr)) return {scale, hn::Mul(scale, hn::Set(kF32, -center_))};
    const Floats shift = load(shifts_, index);
    return {scale, offsets_ ? shift : hn::Neg(hn::Mul(scale, shift))};
  }

 private:
  HWY_INLINE Floats load(const std::byte* array, int64_t index) const {
    if (HWY_LIKELY(!float32_)) return load_halves<hwy::float16_t>(array + 2 * index);
    return hn::LoadU(kF32, reinterpret_cast<const float*>(array) + index);
  }

  const std::byte* scales_;
  const std::byte* shifts_;
  float center_;
  bool float32_;
  bool offsets_;
};

HWY_NOINLINE inline void store_edge(const float* totals, int64_t row, const Output& out, float* y) {
  const int64_t end = std::min(row + kLanes, out.rows.end);
  for (int64_t r = std::max(row, out.rows.begin); r < end; ++r) {
    const int64_t at = r - out.rows.begin;
    y[at] = totals[r - row] + (out.bias == nullptr ? 0.0F : out.bias[at]);
  }
}

/// Stores one input's totals for the weight rows from `row` on, as far as `out` asks for them.
HWY_INLINE void store_totals(Floats totals, int64_t input, int64_t row, const Output& out) {
  float* const y = out.y + input * out.stride;
  if (HWY_LIKELY(row >= out.rows.begin && row + kLanes <= out.rows.end)) {
    const int64_t at = row - out.rows.begin;
    if (out.bias != nullptr) totals = hn::Add(totals, hn::LoadU(kF32, out.bias + at));
    hn::StoreU(totals, kF32, y + at);
    return;
  }
  HWY_ALIGN float lanes[kLanes];
  hn::Store(totals, kF32, lanes);
  store_edge(lanes, row, out, y);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
