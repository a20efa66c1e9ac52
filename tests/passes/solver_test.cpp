#include "torchsmash/passes/mixed_precision/solver.h"

#include <gtest/gtest.h>

#include <random>

namespace torchsmash::testing {
namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}
  size_t below(size_t end) { return random_() % end; }
  double whole(size_t end) { return static_cast<double>(1 + below(end)); }

 private:
  std::mt19937 random_;
};

Problem random_problem(Dice& dice) {
  Problem problem{.rest = {0, dice.whole(5000), dice.whole(1000) * 1e6, dice.whole(8) / 4}};
  for (size_t layers = 1 + dice.below(5); layers > 0; --layers) {
    const double size = std::pow(10, dice.whole(7));
    std::vector<Cost>& options = problem.layers.emplace_back(1 + dice.below(4));
    for (Cost& cost : options) {
      cost = {std::pow(10, -dice.whole(6000) / 1000), size * dice.whole(16),
              1e4 * size * dice.whole(64), dice.whole(40) / 4,
              std::array{0, 4, 8}.at(dice.below(3))};
    }
  }
  Liveness& activations = problem.activations;
  for (int i = 0; i < 5; ++i) {
    Activation& tensor =
        activations.tensors.emplace_back(Activation{.elements = 1000 * dice.whole(100)});
    for (size_t layer = 0; layer < problem.layers.size(); ++layer) {
      if (dice.below(2) == 0) tensor.readers.push_back(layer);
    }
    activations.cuts.push_back({static_cast<size_t>(i)});
    if (i > 0) activations.cuts.back().push_back(dice.below(i));
  }
  return problem;
}

/// In the order of `Limits`, and then the loss; written apart from `Problem`'s own sums.
std::array<double, 7> figures(const Problem& problem, const Choice& choice) {
  Cost sum = problem.rest;
  for (size_t i = 0; i < choice.size(); ++i) {
    const Cost& cost = problem.layers[i][choice[i]];
    sum = {sum.loss + cost.loss, sum.bytes + cost.bytes, sum.bops + cost.bops,
           sum.milliseconds + cost.milliseconds};
  }
  std::vector<double> bytes;
  for (const Activation& tensor : problem.activations.tensors) {
    int bits = tensor.readers.empty() ? 32 : 0;
    for (const size_t i : tensor.readers) {
      const int own = problem.layers[i][choice[i]].input_bits;
      bits = std::max(bits, own == 0 ? 32 : own);
    }
    bytes.push_back(tensor.elements * bits / 8);
  }
  double peak = 0;
  for (const auto& cut : problem.activations.cuts)
    peak = std::max(peak, bytes[cut[0]] + (cut.size() > 1 ? bytes[cut[1]] : 0));
  return {sum.bytes, std::ranges::max(bytes), peak,    sum.bytes + peak,
          sum.bops,  sum.milliseconds,        sum.loss};
}

std::vector<Choice> all_choices(const Problem& problem) {
  std::vector<Choice> all = {{}};
  for (const std::vector<Cost>& options : problem.layers) {
    for (const Choice& start : std::exchange(all, {})) {
      for (size_t i = 0; i < options.size(); ++i) all.emplace_back(start).push_back(i);
    }
  }
  return all;
}

TEST(Solver, EqualsBruteForceUnderEveryMixOfBudgets) {
  int feasible = 0;
  constexpr unsigned kProblems = 63 * 16;
  for (unsigned seed = 0; seed < kProblems; ++seed) {
    Dice dice(seed);
    const Problem problem = random_problem(dice);
    const std::vector<Choice> all = all_choices(problem);
    // Each budget is just what some choice needs, or a little less.
    std::array<double, 6> most = {};
    for (size_t kind = 0; kind < most.size(); ++kind) {
      const double needed =
          figures(problem, all[dice.below(all.size())]).at(kind) - (dice.below(4) == 0 ? 0.25 : 0);
      most.at(kind) = ((1 + seed % 63) >> kind & 1U) != 0 ? needed : INFINITY;
    }
    const auto loss_if_it_fits = [&](const Choice& choice) {
      const std::array<double, 7> used = figures(problem, choice);
      return std::equal(most.begin(), most.end(), used.begin(), std::greater_equal()) ? used.back()
                                                                                      : INFINITY;
    };
    const double best = loss_if_it_fits(std::ranges::min(all, {}, loss_if_it_fits));
    const std::optional<Choice> found =
        solve(problem, {most[0], most[1], most[2], most[3], most[4], most[5]});
    ASSERT_EQ(found.has_value(), std::isfinite(best)) << seed;
    if (!found) continue;
    ++feasible;
    EXPECT_NEAR(loss_if_it_fits(*found), best, 1e-12 * best) << seed;
  }
  EXPECT_GT(feasible, 500);
  EXPECT_LT(feasible, kProblems - 50);
}

}  // namespace
}  // namespace torchsmash::testing
