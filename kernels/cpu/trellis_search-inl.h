// The Viterbi search for the trellis codes of one column of a run.
//
// A state is the last `Lag` codes, with the oldest in the highest bits. A fifth bit is only a sign,
// so it is no part of the state, and the search is then for the magnitudes.
#if defined(TORCHSMASH_TRELLIS_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_TRELLIS_SEARCH_INL_H
#undef TORCHSMASH_TRELLIS_SEARCH_INL_H
#else
#define TORCHSMASH_TRELLIS_SEARCH_INL_H
#endif

#include "kernels/cpu/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

template <int Bits, int Lag>
class TrellisSearch {
 public:
  /// `totals` gets, for each row and state, the least cost of the rows before it.
  TrellisSearch(const Trellis& trellis, float* totals) : totals_(totals) {
    for (int mixed = 0; mixed < kCodes; ++mixed) {
      for (int i = 0; i < 16; ++i)
        levels_[mixed][i] = static_cast<float>(trellis.level(mixed, i % kCodes));
    }
  }

  HWY_NOINLINE void run(std::span<const float> x, const float* costs, uint8_t* codes) const {
    const auto rows = std::ssize(x);
    std::fill_n(totals_, kStates, INFINITY);
    totals_[0] = 0;
    for (int64_t row = 0; row < rows; ++row) advance(x[row], costs[row], totals_ + row * kStates);
    const float* const last = totals_ + rows * kStates;
    int64_t state = std::min_element(last, last + kStates) - last;
    for (int64_t row = rows - 1; row >= 0; --row) {
      codes[row] = state % kCodes;
      state = best_before(state, x[row], costs[row], totals_ + row * kStates);
    }
  }

 private:
  static constexpr int kCodes = 1 << Bits;
  static constexpr int kStates = 1 << (Bits * Lag);
  static constexpr int kMiddles = kStates / kCodes;  ///< The values of all codes but the oldest.
  static constexpr int kQuarter = kCodes / 4;

  /// The middle codes run along the lanes. Two rounds of interleaving then move the new code from
  /// the top of the state to its bottom.
  HWY_INLINE void advance(float x, float cost, float* totals) const {
    HWY_ALIGN float errors[kCodes][16];
    for (int mixed = 0; mixed < kCodes; ++mixed) {
      HWY_UNROLL(4) for (int i = 0; i < 16; i += kLanes) {
        const Floats error = hn::Sub(hn::Load(kF32, &levels_[mixed][i]), all(x));
        hn::Store(hn::Mul(hn::Mul(error, error), all(cost)), kF32, &errors[mixed][i]);
      }
    }
    HWY_ALIGN float halfway[kStates];
    float* const next = totals + kStates;
    for (int middle = 0; middle < kMiddles; middle += kLanes) {
      HWY_UNROLL(4) for (int low = 0; low < kQuarter; ++low) {
        Floats best[4];
        HWY_UNROLL(16) for (int oldest = 0; oldest < kCodes; ++oldest) {
          const Floats before = hn::LoadU(kF32, totals + oldest * kMiddles + middle);
          HWY_UNROLL(4) for (int high = 0; high < 4; ++high) {
            const float* const error = errors[(high * kQuarter + low) ^ oldest] + middle % 16;
            const Floats total = hn::Add(before, hn::Load(kF32, error));
            best[high] = oldest == 0 ? total : hn::Min(best[high], total);
          }
        }
        hn::StoreInterleaved4(best[0], best[1], best[2], best[3], kF32,
                              (kQuarter == 1 ? next : halfway) + 4 * (low * kMiddles + middle));
      }
    }
    for (int i = 0; kQuarter > 1 && i < 4 * kMiddles; i += kLanes) {
      const auto part = [&](int low)
                            HWY_ATTR { return hn::Load(kF32, halfway + 4 * low * kMiddles + i); };
      if constexpr (kQuarter == 2) hn::StoreInterleaved2(part(0), part(1), kF32, next + 2 * i);
      if constexpr (kQuarter == 4)
        hn::StoreInterleaved4(part(0), part(1), part(2), part(3), kF32, next + 4 * i);
    }
  }

  HWY_INLINE int64_t best_before(int64_t state, float x, float cost, const float* totals) const {
    const int64_t middle = state / kCodes;
    float least = INFINITY;
    int64_t best = 0;
    for (int64_t oldest = 0; oldest < kCodes; ++oldest) {
      const float error = levels_[state % kCodes ^ oldest][middle % kCodes] - x;
      const float total = totals[oldest * kMiddles + middle] + error * error * cost;
      best = total < least ? oldest : best;
      least = std::min(least, total);
    }
    return best * kMiddles + middle;
  }

  HWY_ALIGN float levels_[kCodes][16];
  float* totals_;
};

inline void search_trellis(const Trellis& trellis, int bits, std::span<const float> x,
                           const float* costs, float* scratch, uint8_t* codes) {
  if (bits == 2) return TrellisSearch<2, trellis_lag(2)>(trellis, scratch).run(x, costs, codes);
  if (bits == 3) return TrellisSearch<3, trellis_lag(3)>(trellis, scratch).run(x, costs, codes);
  constexpr size_t kLag = trellis_lag(4);
  const TrellisSearch<4, kLag> search(trellis, scratch);
  if (bits == 4) return search.run(x, costs, codes);
  float sizes[kTrellisRows];
  for (size_t row = 0; row < x.size(); ++row) sizes[row] = std::max(x[row], -1 - x[row]);
  search.run({sizes, x.size()}, costs, codes);
  for (size_t row = 0; row < x.size(); ++row)
    codes[row] |= (x[row] < sizes[row] ? 16U : 0U) ^ (row < kLag ? 0U : codes[row - kLag] & 16U);
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
