#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "tests/kernels/random_matrix.h"

namespace torchsmash::kernels {
namespace {

double cost_of(const PanelLayout& layout, const std::vector<uint8_t>& codes,
               const std::vector<float>& x, const std::vector<float>& costs) {
  double total = 0;
  for (int64_t row = 0; row < std::ssize(x); ++row) {
    const double level = trellis_level(layout, row, [&](int64_t r) { return codes[r]; });
    total += costs[row] * (level - x[row]) * (level - x[row]);
  }
  return total;
}

TEST(TrellisSearch, FindsWhatTryingAllCodesFinds) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (const auto& [bits, rows] : {std::pair(2, 8), {3, 6}, {4, 4}, {5, 4}, {4, 1}}) {
    const PanelLayout layout = trellis_layout(bits);
    std::vector<float> x(rows);
    std::vector<float> costs(rows);
    std::vector<uint8_t> codes(rows);
    std::vector<float> scratch(trellis_scratch_floats(bits));
    for (int trial = 0; trial < 4; ++trial) {
      std::ranges::generate(x, [&] { return std::normal_distribution<float>(0, 15)(random); });
      std::ranges::generate(costs, [&] { return static_cast<float>(random() % 5); });
      double least = INFINITY;
      for (int all = 0; all < 1 << (bits * rows); ++all) {
        for (int row = 0; row < rows; ++row) codes[row] = all >> (bits * row) & ((1 << bits) - 1);
        least = std::min(least, cost_of(layout, codes, x, costs));
      }
      for (const KernelSet& set : supported_kernel_sets()) {
        set.search_trellis(layout.trellis, bits, x, costs.data(), scratch.data(), codes.data());
        EXPECT_NEAR(cost_of(layout, codes, x, costs), least, 1e-5 * least)
            << set.name << ", " << bits << " bits";
      }
    }
  }
}

}  // namespace
}  // namespace torchsmash::kernels
