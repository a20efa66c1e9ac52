#pragma once

#include <set>

#include "torchsmash/passes/mixed_precision/sensitivity_analysis.h"

namespace torchsmash {

/// A model that was compressed by a plan or, for a forecast, only sketched.
struct Build {
  Choice choice;
  PendingModel pending;
  double file_bytes = 0;
  double weights = 0;
  double milliseconds = 0;  ///< Only under a latency budget.
  double unseen_bytes = 0;  ///< The part of a forecast's `file_bytes` that `pending` lacks.
};

/// Finds plans whose real size and latency, and not only the solver's sums, are within the budgets.
class BudgetSolver {
 public:
  /// Both arguments must outlive this object.
  BudgetSolver(const SearchInputs& inputs, const SensitivityAnalysis& analysis)
      : inputs_(inputs),
        request_(inputs.request),
        analysis_(analysis),
        problem_(analysis.problem()) {}

  /// Throws if a budget cannot be met. Latencies are not known until the sensitivity analysis is
  /// complete.
  void check_reachable(bool knows_times);

  /// Returns the budgets minus the overhead of the last build over the problem's own sums.
  Limits limits(double max_weights) const;

  /// Solves and builds until the real model is within the budgets.
  Build fit(double max_weights);

  /// Uses any room that the real file has left.
  Build upgraded(Build best);

 private:
  static constexpr int kMaxTries = 12;

  struct Overhead {
    double file = 0;
    double weights = 0;
    double slowdown = 1;
  };

  [[noreturn]] void refuse_size(const Build& least, bool is_exact) const;

  /// Returns the plan with the smallest file. Formats differ in the header and the code that they
  /// need, so this is not always the plan with the smallest tensors.
  Build smallest_file() const;

  /// Predicts a file's size from sketches, since a build can take minutes. It sketches the layers
  /// in which `choice` differs from `base`, or all layers if `base` is null.
  Build forecast(const Choice& choice, const Build* base) const;

  Build build(const Choice& choice) const;

  bool fits(const Build& built) const;

  void learn_overhead(const Build& built);

  /// Solves until a forecast is within the budgets. Returns nothing if no plan is.
  std::optional<Build> solve_by_forecast(double max_weights);

  /// Returns the smallest choice that meets the budgets other than those on the weights' bytes.
  Choice smallest_choice() const;

  /// Upgrades single layers in a forecast, as long as an upgrade helps, fits and is not `refused`.
  Build topped_up(Build best, std::set<Choice> refused);

  const SearchInputs& inputs_;
  const Request& request_;
  const SensitivityAnalysis& analysis_;
  const Problem& problem_;
  Plan smallest_file_;  ///< Is empty unless there is a budget for the file.
  Overhead overhead_;
  double size_margin_ = 0;  ///< The bytes by which a real file may exceed a forecast.
};

}  // namespace torchsmash
