#pragma once

#include <set>

#include "torchsmash/passes/mixed_precision/sensitivity_analysis.h"

namespace torchsmash {

/// A plan that has been carried out, or for a forecast only sketched.
struct Build {
  Choice choice;
  PendingModel pending;
  double file_bytes = 0;
  double weights = 0;
  double milliseconds = 0;  ///< Only under a latency budget.
  double unseen_bytes = 0;  ///< The part of a forecast's `file_bytes` that `pending` lacks.
};

/// Builds plans whose real size and time, and not only the solver's sums, are within the budgets.
class BudgetSolver {
 public:
  /// All must outlive this.
  BudgetSolver(const SearchInputs& inputs, const Request& request, const DataModule& data,
               const SensitivityAnalysis& analysis)
      : inputs_(inputs),
        request_(request),
        data_(data),
        analysis_(analysis),
        problem_(analysis.problem()) {}

  /// Throws if a budget is out of reach. Before the survey is complete, times are not known.
  void check_reachable(bool knows_times);

  /// The budgets, less what the last build had on top of the problem's own sums.
  Limits limits(double most_weights) const;

  /// Solves and builds until the real thing is within the budgets.
  Build fit(double most_weights);

  /// Uses any room that the real file has left.
  Build upgraded(Build best);

 private:
  static constexpr int kMaxTries = 12;

  struct Overhead {
    double file = 0;
    double weights = 0;
    double slowness = 1;
  };

  [[noreturn]] void refuse_size(const Build& least, bool is_exact) const;

  /// Formats differ in the header and the code that they need, so this is not always the plan with
  /// the smallest tensors.
  Build smallest_file() const;

  /// A build can take minutes, so a file's size is first found with sketches: of the layers in
  /// which `choice` differs from `base`, or without one of all.
  Build forecast(const Choice& choice, const Build* base) const;

  Build build(const Choice& choice) const;

  bool fits(const Build& built) const;

  void learn_overhead(const Build& built);

  /// Solves until a forecast is within the budgets. Nothing if no plan is.
  std::optional<Build> foresee(double most_weights);

  /// Within the budgets that are not on bytes of weights.
  Choice smallest_choice() const;

  /// A forecast with upgrades of single layers, as long as one helps, fits and is not `refused`.
  Build topped_up(Build best, std::set<Choice> refused);

  const SearchInputs& inputs_;
  const Request& request_;
  const DataModule& data_;
  const SensitivityAnalysis& analysis_;
  const Problem& problem_;
  Plan smallest_file_;  ///< Empty without a budget for the file.
  Overhead overhead_;
  double doubt_ = 0;  ///< What a real file may have on top of a forecast.
};

}  // namespace torchsmash
