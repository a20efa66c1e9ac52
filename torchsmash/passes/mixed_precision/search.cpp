#include "torchsmash/passes/mixed_precision/search.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/config/report_text.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/passes/mixed_precision/budget_solver.h"
#include "torchsmash/passes/mixed_precision/metric_gate.h"
#include "torchsmash/passes/mixed_precision/solver.h"

namespace torchsmash {
namespace {

class Search {
 public:
  Search(const SearchInputs& inputs, Request request, const DataModule& data)
      : request_(std::move(request)),
        data_(data),
        analysis_(inputs, request_, data),
        problem_(analysis_.problem()),
        solver_(inputs, request_, data_, analysis_) {}

  PendingModel run(MetricGate* metric_gate) {
    analysis_.price_smallest();
    solver_.check_reachable(/*knows_times=*/false);
    const std::vector<std::string> warnings = analysis_.complete(report_);
    solver_.check_reachable(/*knows_times=*/true);
    Build best = metric_gate == nullptr ? solver_.upgraded(solver_.fit(INFINITY))
                                        : smallest_that_passes(*metric_gate);
    report_.chosen = {best.file_bytes, problem_.sum(best.choice, &Cost::loss)};
    report_.utilization = problem_.utilization(best.choice);
    report_.utilization.total +=
        best.weights - std::exchange(report_.utilization.weights, best.weights);
    if (std::isfinite(request_.limits.milliseconds)) report_.milliseconds = best.milliseconds;
    sweep(best.file_bytes - problem_.sum(best.choice, &Cost::bytes));
    SmashReport& result = best.pending.report;
    result.warnings.insert(result.warnings.end(), warnings.begin(), warnings.end());
    result.plan = analysis_.plan_of(best.choice);
    result.search = report_;
    return std::move(best.pending);
  }

 private:
  double least_bytes() const { return problem_.sum(problem_.least(&Cost::bytes), &Cost::bytes); }

  /// Bisects the size. Only a build that has passed is ever returned.
  Build smallest_that_passes(MetricGate& metric_gate) {
    constexpr double kPrecision = 1.02;
    std::optional<Build> best;
    const auto attempt = [&](double most_weights) {
      Build built = solver_.fit(most_weights);
      const nlohmann::json quality = metric_gate.score(built.pending);
      const bool passes = metric_gate.passes(quality);
      if (passes || !best) report_.quality = quality;
      if (passes && (!best || built.weights < best->weights)) best = std::move(built);
      return passes;
    };
    const double least = least_bytes();
    double low = least;
    double high = std::min(solver_.limits(INFINITY).weights,
                           problem_.sum(problem_.least(&Cost::loss), &Cost::bytes));
    while (high > kPrecision * low) {
      const double middle = std::sqrt(low * high);
      if (attempt(middle)) {
        high = std::min(middle, problem_.sum(best->choice, &Cost::bytes));
      } else {
        low = middle;
      }
    }
    if (low == least) attempt(least);
    if (!best && !attempt(INFINITY))
      fail_budget("max_drop cannot be met: even the best plan within the budgets gives {}",
                  report_.quality.is_null() ? "NaN" : quality_text(report_.quality));
    return *std::move(best);
  }

  /// From the smallest plan up to about 8 bits, or to the chosen one.
  void sweep(double overhead) {
    constexpr int kPoints = 12;
    const double low = least_bytes();
    const double high = std::min(std::max(4 * low, report_.chosen.file_bytes),
                                 problem_.sum(problem_.least(&Cost::loss), &Cost::bytes));
    for (int i = 0; i < kPoints; ++i) {
      Limits only_size;
      only_size.weights = low * std::pow(std::max(1.0, high / low), i / (kPoints - 1.0));
      const std::optional<Choice> choice = solve(problem_, only_size);
      if (!choice) continue;
      const SearchReport::Point point{problem_.sum(*choice, &Cost::bytes) + overhead,
                                      problem_.sum(*choice, &Cost::loss)};
      if (report_.curve.empty() || point.loss < report_.curve.back().loss)
        report_.curve.push_back(point);
    }
  }

  Request request_;
  DataModule data_;
  SensitivityAnalysis analysis_;
  const Problem& problem_;
  BudgetSolver solver_;
  SearchReport report_;
};

}  // namespace

PendingModel search_plan(const SearchInputs& inputs) {
  const Request request(inputs.config.get(MixedPrecision::kName));
  const DataModule all = inputs.config.data();
  DataModule data = all.for_calibration();
  if (!request.gate) return Search(inputs, request, data).run(nullptr);
  DataModule held_out = all.test();
  if (all.train().empty() && all.validation().empty()) {
    if (all.size() < 2)
      fail("max_drop is checked on data that is held out, so it needs two or more batches");
    std::tie(held_out, data) = hold_out(all);
  }
  MetricGate metric_gate(inputs.model, *request.gate, held_out);
  return Search(inputs, request, data).run(&metric_gate);
}

}  // namespace torchsmash
