#include "torchsmash/passes/mixed_precision/solver.h"

#include <interfaces/highs_c_api.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

/// A linear expression: a sum of variables with coefficients, and a constant.
struct Sum {
  std::vector<std::pair<HighsInt, double>> terms = {};
  double constant = 0;

  Sum& operator+=(const Sum& other) {
    terms.insert(terms.end(), other.terms.begin(), other.terms.end());
    constant += other.constant;
    return *this;
  }
};

/// A mixed-integer program that minimizes over non-negative variables.
class IntegerProgram {
 public:
  HighsInt add_variable(double cost, bool is_binary) {
    costs_.push_back(cost);
    most_.push_back(is_binary ? 1 : HUGE_VAL);
    kinds_.push_back(is_binary ? kHighsVarTypeInteger : kHighsVarTypeContinuous);
    return static_cast<HighsInt>(costs_.size() - 1);
  }

  /// Each variable may occur once.
  void require(const Sum& sum, double most, double least = -HUGE_VAL) {
    if (std::isinf(most)) return;
    // Bytes and BOPS are huge, and the solver's tolerances are absolute.
    double scale = 0;
    for (const auto& [variable, factor] : sum.terms) scale = std::max(scale, std::abs(factor));
    scale = scale > 1000 ? 1000 / scale : 1;
    starts_.push_back(static_cast<HighsInt>(variables_.size()));
    for (const auto& [variable, factor] : sum.terms) {
      if (factor == 0) continue;
      variables_.push_back(variable);
      factors_.push_back(scale * factor);
    }
    lows_.push_back(scale * (least - sum.constant));
    highs_.push_back(scale * (most - sum.constant));
  }

  /// A new quantity that is at least each of `sums`. Its variable counts in steps of `unit`.
  Sum at_least(const std::vector<Sum>& sums, double unit) {
    const HighsInt variable = add_variable(0, false);
    for (Sum sum : sums) require(sum += {{{variable, -unit}}}, 0);
    return {{{variable, unit}}};
  }

  std::optional<std::vector<double>> solve(double gap) const {
    const std::unique_ptr<void, void (*)(void*)> solver(Highs_create(), Highs_destroy);
    Highs_setBoolOptionValue(solver.get(), "output_flag", 0);
    Highs_setStringOptionValue(solver.get(), "parallel", "off");
    for (const auto& [option, value] : {std::pair("mip_rel_gap", gap),
                                        {"mip_abs_gap", 0.0},
                                        {"mip_feasibility_tolerance", 1e-9},
                                        {"time_limit", 60.0}})
      Highs_setDoubleOptionValue(solver.get(), option, value);
    const auto count = [](const auto& list) { return static_cast<HighsInt>(list.size()); };
    std::vector<double> values(costs_.size());
    if (Highs_passMip(solver.get(), count(costs_), count(lows_), count(factors_),
                      kHighsMatrixFormatRowwise, kHighsObjSenseMinimize, 0, costs_.data(),
                      values.data(), most_.data(), lows_.data(), highs_.data(), starts_.data(),
                      variables_.data(), factors_.data(), kinds_.data()) == kHighsStatusError ||
        Highs_run(solver.get()) == kHighsStatusError) {
      fail_system("HiGHS failed on the integer program");
    }
    if (Highs_getModelStatus(solver.get()) == kHighsModelStatusInfeasible) return std::nullopt;
    HighsInt status = 0;
    Highs_getIntInfoValue(solver.get(), "primal_solution_status", &status);
    if (status != kHighsSolutionStatusFeasible)
      fail_system("HiGHS found no plan, and ended with status {}",
                  Highs_getModelStatus(solver.get()));
    Highs_getSolution(solver.get(), values.data(), nullptr, nullptr, nullptr);
    return values;
  }

 private:
  std::vector<double> costs_;
  std::vector<double> most_;
  std::vector<HighsInt> kinds_;
  std::vector<HighsInt> starts_;
  std::vector<HighsInt> variables_;
  std::vector<double> factors_;
  std::vector<double> lows_;
  std::vector<double> highs_;
};

bool limits_activations(const Limits& limits) {
  return std::isfinite(
      std::min({limits.largest_activation, limits.peak_activations, limits.total}));
}

/// Returns the Pareto-optimal options: no other matches or beats them in the loss and in every
/// limited cost.
std::vector<size_t> worthwhile(const std::vector<Cost>& options, const Limits& limits) {
  const auto is_as_good = [&](const Cost& a, const Cost& b) {
    const bool reads_as_little =
        b.input_bits == 0 || (a.input_bits != 0 && a.input_bits <= b.input_bits);
    return a.loss <= b.loss &&
           (a.bytes <= b.bytes || std::isinf(std::min(limits.weights, limits.total))) &&
           (a.bops <= b.bops || std::isinf(limits.bops)) &&
           (a.milliseconds <= b.milliseconds || std::isinf(limits.milliseconds)) &&
           (reads_as_little || !limits_activations(limits));
  };
  std::vector<size_t> order(options.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](size_t i) { return std::pair(options[i].loss, options[i].bytes); });
  std::vector<size_t> kept;
  for (const size_t i : order) {
    if (std::ranges::none_of(kept, [&](size_t k) { return is_as_good(options[k], options[i]); }))
      kept.push_back(i);
  }
  return kept;
}

class Formulation {
 public:
  Formulation(const Problem& problem, const Limits& limits) : problem_(problem) {
    std::vector<double> losses;
    for (const std::vector<Cost>& layer : problem.layers) {
      for (const size_t i : options_.emplace_back(worthwhile(layer, limits))) {
        if (layer[i].loss > 0) losses.push_back(layer[i].loss);
      }
    }
    std::ranges::sort(losses);
    const double scale = losses.empty() ? 1 : 1e4 / losses[losses.size() / 2];
    for (size_t layer = 0; layer < options_.size(); ++layer) {
      Sum one;
      for (const size_t i : options_[layer])
        one.terms.emplace_back(
            program_.add_variable(std::min(1e13, scale * problem.layers[layer][i].loss), true), 1);
      firsts_.push_back(one.terms[0].first);
      program_.require(one, 1, 1);
    }
    program_.require(sum_of(&Cost::bytes), limits.weights);
    program_.require(sum_of(&Cost::bops), limits.bops);
    program_.require(sum_of(&Cost::milliseconds), limits.milliseconds);
    if (limits_activations(limits)) limit_activations(limits);
  }

  std::optional<Choice> solve() const {
    const bool is_small =
        std::ranges::count_if(options_, [](const auto& all) { return all.size() > 1; }) <= 32;
    const std::optional<std::vector<double>> values = program_.solve(is_small ? 0 : 5e-4);
    if (!values) return std::nullopt;
    Choice choice;
    for (size_t layer = 0; layer < options_.size(); ++layer) {
      const auto first = values->begin() + firsts_[layer];
      choice.push_back(
          options_[layer][std::max_element(first, first + std::ssize(options_[layer])) - first]);
    }
    return choice;
  }

  void forbid(const Choice& choice) {
    Sum same;
    for (size_t layer = 0; layer < choice.size(); ++layer)
      same.terms.emplace_back(firsts_[layer] + (std::ranges::find(options_[layer], choice[layer]) -
                                                options_[layer].begin()),
                              1);
    program_.require(same, static_cast<double>(choice.size() - 1));
  }

 private:
  template <typename Value>
  Sum of_layer(size_t layer, const Value& value) const {
    const auto at = [&](size_t i) -> double {
      return std::invoke(value, problem_.layers[layer][i]);
    };
    Sum sum{.constant = at(std::ranges::min(options_[layer], {}, at))};
    for (const size_t i : options_[layer])
      sum.terms.emplace_back(firsts_[layer] + std::ssize(sum.terms), at(i) - sum.constant);
    return sum;
  }

  Sum sum_of(double Cost::* part) const {
    Sum sum{.constant = problem_.rest.*part};
    for (size_t layer = 0; layer < options_.size(); ++layer) sum += of_layer(layer, part);
    return sum;
  }

  void limit_activations(const Limits& limits) {
    std::vector<Sum> tensors;
    double largest = 1;
    for (const Activation& tensor : problem_.activations.tensors) {
      const double unit = tensor.elements / 8;
      std::vector<Sum> needs;
      needs.reserve(tensor.readers.size());
      for (const size_t layer : tensor.readers)
        needs.push_back(
            of_layer(layer, [&](const Cost& cost) { return unit * bits_for(tensor, cost); }));
      tensors.push_back(needs.empty() ? Sum{.constant = unit * tensor.bits}
                                      : program_.at_least(needs, unit));
      program_.require(tensors.back(), limits.largest_activation);
      largest = std::max(largest, unit);
    }
    std::vector<Sum> cuts;
    for (const std::vector<size_t>& cut : problem_.activations.cuts) {
      cuts.emplace_back();
      for (const size_t tensor : cut) cuts.back() += tensors[tensor];
    }
    Sum peak = program_.at_least(cuts, largest);
    program_.require(peak, limits.peak_activations);
    program_.require(peak += sum_of(&Cost::bytes), limits.total);
  }

  const Problem& problem_;
  IntegerProgram program_;
  std::vector<std::vector<size_t>> options_;
  std::vector<HighsInt> firsts_;  ///< Each layer's first variable.
};

}  // namespace

std::vector<Choice> upgrades(const Problem& problem, const Limits& limits, const Choice& choice) {
  std::multimap<double, Choice> found;
  Choice changed = choice;
  for (size_t layer = 0; layer < choice.size(); changed[layer] = choice[layer], ++layer) {
    const std::vector<Cost>& options = problem.layers[layer];
    for (changed[layer] = 0; changed[layer] < options.size(); ++changed[layer]) {
      const double change = options[changed[layer]].loss - options[choice[layer]].loss;
      if (change < 0 && problem.fits(changed, limits)) found.emplace(change, changed);
    }
  }
  std::vector<Choice> all;
  all.reserve(found.size());
  for (auto& [change, better] : found) all.push_back(std::move(better));
  return all;
}

std::optional<Choice> solve(const Problem& problem, const Limits& limits) {
  constexpr int kMaxTries = 100;
  Formulation formulation(problem, limits);
  for (int i = 0; i < kMaxTries; ++i) {
    std::optional<Choice> choice = formulation.solve();
    if (!choice) return std::nullopt;
    if (!problem.fits(*choice, limits)) {
      formulation.forbid(*choice);  // It fits only within the solver's tolerance.
      continue;
    }
    // These take up what the solver's gap has left.
    for (std::vector<Choice> better; !(better = upgrades(problem, limits, *choice)).empty();)
      choice = better[0];
    return choice;
  }
  fail_system("HiGHS keeps finding plans that exceed the budget by a rounding error");
}

void check_solvable(Problem problem, const Limits& limits) {
  problem.check_reachable(limits);
  for (std::vector<Cost>& options : problem.layers) {
    for (Cost& cost : options) cost.loss = 0;
  }
  if (solve(problem, limits)) return;
  if (solve(problem, {.total = limits.total}))
    fail_budget("each budget can be met alone, but no plan meets them all");
  // Static quantization shrinks activations and adds to the weights, so the two minima do not give
  // the minimum of the sum.
  Choice best = problem.least(&Cost::bytes);
  for (double low = limits.total; problem.utilization(best).total - low > 0.5;) {
    const double middle = (low + problem.utilization(best).total) / 2;
    const std::optional<Choice> choice = solve(problem, {.total = middle});
    if (!choice) low = middle;
    best = choice.value_or(best);
  }
  const Utilization used = problem.utilization(best);
  fail_budget(
      "max_total of {:.0f} bytes cannot be met: the least is {:.0f} bytes, held up by {:.0f} bytes "
      "of activations, and among the weights by {}",
      limits.total, std::ceil(used.total), used.peak_activations,
      problem.largest_shares(best, &Cost::bytes));
}

}  // namespace torchsmash
