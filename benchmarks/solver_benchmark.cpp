// The time of the mixed-precision solver on 1,000 layers with 12 candidates each, and how far its
// answer is at most from the optimum.
#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <random>

#include "torchsmash/base/stopwatch.h"
#include "torchsmash/passes/mixed_precision/solver.h"

namespace {

using namespace torchsmash;

Problem make_problem(unsigned seed) {
  std::mt19937 random(seed);
  std::lognormal_distribution<double> spread;
  Problem problem;
  for (size_t layer = 0; layer < 1000; ++layer) {
    const double elements = 4096 * std::ceil(100 * spread(random));
    const double uses = std::ceil(10 * spread(random));
    const double sensitivity = std::pow(spread(random), 2);
    std::vector<Cost>& options = problem.layers.emplace_back();
    for (const int bits : {2, 3, 4, 5, 6, 8}) {
      for (const int input_bits : {8, 4}) {
        const double loss = sensitivity * (std::pow(4, -bits) + std::pow(4, -input_bits)) *
                            std::pow(spread(random), 0.2);
        options.push_back({loss, elements * (bits + 0.5) / 8, elements * uses * bits * input_bits,
                           0, input_bits});
      }
    }
    problem.activations.tensors.push_back({.elements = 1000 * uses, .readers = {layer}});
    problem.activations.cuts.push_back({layer});
    if (layer > 0) problem.activations.cuts.back().push_back(layer - 1);
  }
  return problem;
}

/// The largest value of a concave function of a positive price.
double maximum(const std::function<double(double)>& function) {
  double low = -50;
  double high = 0;
  for (int step = 0; step < 50; ++step) {
    const double left = std::lerp(low, high, 1.0 / 3);
    const double right = std::lerp(low, high, 2.0 / 3);
    function(std::exp(left)) <= function(std::exp(right)) ? low = left : high = right;
  }
  return function(std::exp(low));
}

/// Lagrange's: with prices in place of the budgets, no plan that fits can lose less.
double lower_bound(const Problem& problem, const Limits& limits) {
  const auto at_prices = [&](double of_byte, double of_bop) {
    double sum = -of_byte * limits.weights - (of_bop == 0 ? 0 : of_bop * limits.bops);
    for (const std::vector<Cost>& options : problem.layers) {
      const auto priced = [&](const Cost& cost) {
        return cost.loss + of_byte * cost.bytes + of_bop * cost.bops;
      };
      sum += priced(std::ranges::min(options, {}, priced));
    }
    return sum;
  };
  return maximum([&](double of_byte) {
    return std::isinf(limits.bops)
               ? at_prices(of_byte, 0)
               : maximum([&](double of_bop) { return at_prices(of_byte, of_bop); });
  });
}

}  // namespace

int main() {
  for (const std::string_view budgets :
       {"weights", "weights and BOPS", "weights, BOPS, peak and total"}) {
    double slowest = 0;
    double widest = 0;
    for (unsigned seed = 0; seed < 5; ++seed) {
      const Problem problem = make_problem(seed);
      const Utilization uniform =
          problem.utilization(Choice(problem.layers.size(), 4));  // 4 and 8 bits.
      Limits limits{.weights = uniform.weights};
      if (budgets != "weights") limits.bops = 0.7 * uniform.bops;
      if (budgets.ends_with("total")) {
        limits.peak_activations = 0.9 * uniform.peak_activations;
        limits.total = uniform.weights + 0.7 * uniform.peak_activations;
      }
      const Stopwatch watch;
      const Choice choice = solve(problem, limits).value();
      slowest = std::max(slowest, watch.seconds());
      widest =
          std::max(widest, problem.sum(choice, &Cost::loss) / lower_bound(problem, limits) - 1);
    }
    // That bound knows nothing of activations.
    const std::string gap = budgets.ends_with("total")
                                ? ""
                                : fmt::format(", and {:.3f}% above a lower bound", 100 * widest);
    std::cout << fmt::format("{}: at most {:.1f} s{}\n", budgets, slowest, gap) << std::flush;
  }
}
