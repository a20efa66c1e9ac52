// How the matmul kernels gather their sums, a panel at a time, and store them.
#if defined(TORCHSMASH_OUTPUTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_OUTPUTS_INL_H
#undef TORCHSMASH_OUTPUTS_INL_H
#else
#define TORCHSMASH_OUTPUTS_INL_H
#endif

#include <functional>
#include <utility>

#include "kernels/cpu/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The panels that hold the rows of `out`.
HWY_INLINE Range panels_of(const Output& out) {
  return {out.rows.begin / kPanelRows, divide_up(out.rows.end, kPanelRows)};
}

/// About so many inputs are finished together, which makes up for starting the epilogue.
constexpr int64_t kInputsPerStore = 16;

/// One panel's share of an `Output`, of which only a part may be asked for.
class PanelOutput {
 public:
  PanelOutput(const Output& out, int64_t panel)
      : out_(out.narrowed({std::max(out.rows.begin, panel * kPanelRows),
                           std::min(out.rows.end, (panel + 1) * kPanelRows)})),
        lanes_{out_.rows.begin - panel * kPanelRows, out_.rows.end - panel * kPanelRows} {}

  Range lanes() const { return lanes_; }

  /// Makes `store` multiply the sums by `factors` first. They must outlive this.
  HWY_INLINE void scale_by(PanelColumn& factors) {
    float* const own = factors.data() + lanes_.begin;
    if (const float* scales = std::exchange(out_.epilogue.scales, own))
      std::transform(own, factors.data() + lanes_.end, scales, own, std::multiplies());
  }

  /// Asks for the lines that `store` will touch. They lie too far apart for the CPU to foresee.
  HWY_INLINE void prefetch(int64_t first, int64_t count) const {
    const int64_t last = lanes_.end - lanes_.begin - 1;
    for (const float* array : {static_cast<const float*>(out_.y), out_.epilogue.residual}) {
      if (array == nullptr) continue;
      HWY_UNROLL(8) for (int64_t i = first; i < first + count; ++i) {
        hwy::Prefetch(array + i * out_.stride);
        hwy::Prefetch(array + i * out_.stride + last);
      }
    }
  }

  /// Finishes the sums of `count` inputs, from `first` on.
  HWY_INLINE void store(int64_t first, int64_t count, const PanelColumn* sums) const {
    finish_sums({sums->data() + lanes_.begin, kPanelRows}, count, out_.narrowed(out_.rows, first));
  }

 private:
  Output out_;
  Range lanes_;
};

/// Calls `add(panel, gap, count, totals)` so as to cover the panels of `out`. It must add one
/// input's products with `count` panels, which are `gap` apart, to their totals.
template <int Streams, typename Add>
HWY_INLINE void sum_streams(const Output& out, const Add& add) {
  const auto [begin, end] = panels_of(out);
  const int64_t gap = divide_up(end - begin, std::min(Streams, kStreaming.streams));
  for (int64_t panel = begin; panel < begin + gap; ++panel) {
    const int64_t count = divide_up(end - panel, gap);
    HWY_ALIGN PanelColumn totals[Streams] = {};
    add(panel, gap, count, totals);
    for (int64_t i = 0; i < count; ++i) PanelOutput(out, panel + i * gap).store(0, 1, &totals[i]);
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
