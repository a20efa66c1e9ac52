#include "torchsmash/passes/mixed_precision/budget_solver.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/passes/mixed_precision/solver.h"
#include "torchsmash/pipeline/compress_weights.h"

namespace torchsmash {

void BudgetSolver::refuse_size(const Build& least, bool is_exact) const {
  fail_budget(
      "max_size of {:.0f} bytes cannot be met: the least is {}{:.0f} bytes, of which {:.0f} are "
      "not tensors; the largest are {}",
      request_.file_bytes, is_exact ? "" : "about ", least.file_bytes,
      least.file_bytes - least.weights, problem_.largest_shares(least.choice, &Cost::bytes));
}

void BudgetSolver::check_reachable(bool knows_times) {
  Limits limits = request_.limits;
  if (!knows_times) limits.milliseconds = INFINITY;
  check_solvable(problem_, limits);
  // The digits of each weight's error are in the file, and their number varies.
  if (knows_times && !analysis_.is_sketch_exact())
    size_margin_ = 8 + std::ceil(std::sqrt(problem_.layers.size()));
  if (knows_times || std::isinf(request_.file_bytes)) return;
  const Build smallest = smallest_file();
  const double least = smallest.file_bytes;
  smallest_file_ = analysis_.plan_of(smallest.choice);
  learn_overhead(smallest);
  // Calibration leaves other notes in the file than a sketch does.
  const double margin =
      analysis_.is_sketch_exact() ? 0 : 32 * static_cast<double>(problem_.layers.size());
  if (least - margin > request_.file_bytes)
    refuse_size(smallest, margin == 0 && analysis_.is_small());
}

Build BudgetSolver::smallest_file() const {
  constexpr double kMaxSaving = 4096;
  Build best = forecast(problem_.least(&Cost::bytes), nullptr);
  const Choice start = best.choice;
  int trials = analysis_.is_small() ? 100 : 0;
  for (size_t i = 0; i < start.size(); ++i) {
    const std::vector<Cost>& options = problem_.layers[i];
    for (size_t option = 0; option < options.size() && trials > 0; ++option) {
      if (option == start[i] || options[option].bytes > options[start[i]].bytes + kMaxSaving ||
          options[option].input_bits != options[start[i]].input_bits)
        continue;
      --trials;
      Choice changed = best.choice;
      changed[i] = option;
      if (Build other = forecast(changed, &best); other.file_bytes < best.file_bytes)
        best = std::move(other);
    }
  }
  return best;
}

Limits BudgetSolver::limits(double max_weights) const {
  Limits result = request_.limits;
  result.weights = std::min(
      {max_weights, result.weights - overhead_.weights, request_.file_bytes - overhead_.file});
  result.total -= overhead_.weights;
  result.milliseconds /= overhead_.slowdown;
  return result;
}

Build BudgetSolver::forecast(const Choice& choice, const Build* base) const {
  Build result = base != nullptr
                     ? *base
                     : Build{.pending = analysis_.sketch(inputs_.blank, analysis_.plan_of(choice)),
                             .unseen_bytes = size_margin_};
  const std::vector<size_t> changed =
      analysis_.differences(choice, base == nullptr ? Choice() : base->choice);
  if (base != nullptr) analysis_.sketch_into(result.pending, choice, changed);
  analysis_.borrow_notes(result.pending, choice, changed);
  result.choice = choice;
  result.weights = problem_.sum(choice, &Cost::bytes) + overhead_.weights;
  result.file_bytes = static_cast<double>(inputs_.file_bytes(result.pending)) + result.unseen_bytes;
  return result;
}

Build BudgetSolver::build(const Choice& choice) const {
  const SmashConfig config = SmashConfig(inputs_.config).set_plan(analysis_.plan_of(choice));
  Build result{choice, compress_weights(inputs_.model, inputs_.blank, config, inputs_.data,
                                        Purpose::kResult, inputs_.progress)};
  result.file_bytes = static_cast<double>(inputs_.file_bytes(result.pending));
  result.weights = static_cast<double>(result.pending.report.bytes());
  if (std::isfinite(request_.limits.milliseconds))
    result.milliseconds = analysis_.milliseconds(result.pending);
  return result;
}

bool BudgetSolver::fits(const Build& built) const {
  const Limits& most = request_.limits;
  return built.file_bytes <= request_.file_bytes && built.weights <= most.weights &&
         built.milliseconds <= most.milliseconds &&
         built.weights + problem_.utilization(built.choice).peak_activations <= most.total;
}

void BudgetSolver::learn_overhead(const Build& built) {
  const double predicted = problem_.sum(built.choice, &Cost::bytes);
  overhead_.file = built.file_bytes - predicted;
  overhead_.weights = built.weights - predicted;
  if (built.milliseconds > request_.limits.milliseconds)
    overhead_.slowdown =
        1.02 * built.milliseconds / problem_.sum(built.choice, &Cost::milliseconds);
}

std::optional<Build> BudgetSolver::solve_by_forecast(double max_weights) {
  std::optional<Build> estimate;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const std::optional<Choice> choice = solve(problem_, limits(max_weights));
    if (!choice) return std::nullopt;
    estimate = forecast(*choice, estimate ? &*estimate : nullptr);
    learn_overhead(*estimate);
    // The first overhead was that of another plan.
    if (tries > 0 && fits(*estimate))
      return std::isinf(max_weights) ? topped_up(*estimate, {}) : estimate;
    overhead_.file += 16 * tries * tries;
  }
  return std::nullopt;
}

Build BudgetSolver::fit(double max_weights) {
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const bool is_size_at_stake = std::isfinite(request_.file_bytes) &&
                                  max_weights + overhead_.file >= 0.99 * request_.file_bytes;
    const std::optional<Build> estimate =
        is_size_at_stake ? solve_by_forecast(max_weights) : std::nullopt;
    std::optional<Choice> choice =
        estimate ? estimate->choice : solve(problem_, limits(max_weights));
    const bool is_last_resort = !choice;
    if (is_last_resort) choice = smallest_choice();
    Build built = build(*choice);
    learn_overhead(built);
    if (fits(built)) return built;
    if (built.file_bytes > request_.file_bytes && is_last_resort) refuse_size(built, true);
    if (is_last_resort) break;
    if (estimate && built.file_bytes > request_.file_bytes)
      size_margin_ += built.file_bytes - estimate->file_bytes + 16 * (tries + 1);
    overhead_.file += 16 * tries * tries;
  }
  fail_budget(
      "each budget can be met alone, but no plan that was built meets them all{}",
      overhead_.slowdown > 1
          ? fmt::format("; the model runs {:.2f} times as long as its kernels' times suggest",
                        overhead_.slowdown)
          : "");
}

Choice BudgetSolver::smallest_choice() const {
  Limits others = request_.limits;
  others.milliseconds /= overhead_.slowdown;
  if (const std::optional<Choice> known = analysis_.choice_of(smallest_file_);
      known && problem_.fits(*known, others))
    return *known;
  Problem by_size = problem_;
  for (std::vector<Cost>& options : by_size.layers) {
    const double least = std::ranges::min(options, {}, &Cost::bytes).bytes;
    for (Cost& cost : options) cost.loss = cost.bytes - least + cost.loss / (1 + cost.loss) / 2;
  }
  others = request_.limits;
  others.weights = INFINITY;
  const std::optional<Choice> choice = solve(by_size, others);
  if (!choice) fail_budget("each budget can be met alone, but no plan meets them all");
  return *choice;
}

Build BudgetSolver::topped_up(Build best, std::set<Choice> refused) {
  for (int misses = 0; misses < kMaxTries;) {
    learn_overhead(best);
    const std::vector<Choice> choices = upgrades(problem_, limits(INFINITY), best.choice);
    const auto next = std::ranges::find_if(
        choices, [&](const Choice& choice) { return refused.insert(choice).second; });
    if (next == choices.end()) break;
    Build estimate = forecast(*next, &best);
    misses += fits(estimate) ? 0 : 1;
    if (fits(estimate)) best = std::move(estimate);
  }
  return best;
}

Build BudgetSolver::upgraded(Build best) {
  std::set<Choice> refused;
  for (int tries = 0; tries < kMaxTries && std::isinf(request_.limits.milliseconds); ++tries) {
    const Choice better = topped_up(best, refused).choice;
    if (better == best.choice) break;
    refused.insert(better);
    if (Build built = build(better); fits(built)) best = std::move(built);
  }
  return best;
}

}  // namespace torchsmash
