#include "torchsmash/evaluation/timing.h"

#include <ATen/core/functional.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "torchsmash/evaluation/running_mean.h"

namespace torchsmash {
namespace {

constexpr int64_t kMinTurns = 6;
constexpr int64_t kMaxTurns = 20;
constexpr double kBudgetMs = 2000;  // The time budget of each workload.

// A turn is long enough for a small model to have the caches to itself.
constexpr double kTurnMs = 100;
constexpr int64_t kMaxRunsInTurn = 50;
constexpr int64_t kControlRuns = 11;

// Speedups below these margins are not significant, however steady. Two copies of a model differ in
// memory layout, and between separate timings the machine changes in ways that the control workload
// misses.
constexpr double kMarginInTurns = 1.03;
constexpr double kMarginApart = 1.25;

/// `runs` is zero for a turn of the usual length.
std::vector<double> take_turn(const TimedWork& work, int64_t runs, double& spent) {
  std::vector<double> times;
  const double end = spent + kTurnMs;
  while (runs > 0 ? std::ssize(times) < runs : spent < end && std::ssize(times) < kMaxRunsInTurn)
    spent += times.emplace_back(std::max(work.run(), 1e-6));
  return times;
}

/// A 20% trimmed mean, which a stall cannot move, with Yuen's standard error.
struct TrimmedMean {
  explicit TrimmedMean(std::vector<double> values) {
    std::ranges::sort(values);
    const int64_t cut = std::ssize(values) / 5;
    const auto all = static_cast<double>(values.size());
    const auto kept = static_cast<double>(std::ssize(values) - 2 * cut);
    mean = std::accumulate(values.begin() + cut, values.end() - cut, 0.0) / kept;
    const double low = values[cut];
    const double high = values[values.size() - 1 - cut];
    for (double& value : values) value = std::clamp(value, low, high);
    const double error =
        *mean_of(values).standard_error * std::sqrt(all * (all - 1) / (kept * (kept - 1)));
    // This approximates Student's t at 99%, for 2 or more degrees of freedom.
    const double freedom = kept - 1;
    half_width =
        error * (2.576 + 4.9 / freedom + 8.8 / std::pow(freedom, 2) + 21 / std::pow(freedom, 3));
  }

  double mean;
  double half_width;
};

std::vector<double> log_medians(const Timing& timing) {
  return c10::fmap(timing.medians(), [](double median) { return std::log(median); });
}

}  // namespace

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)],
                   place - std::floor(place));
}

std::vector<double> Timing::runs() const {
  std::vector<double> all;
  for (const std::vector<double>& turn : turns) all.insert(all.end(), turn.begin(), turn.end());
  return all;
}

std::vector<double> Timing::medians() const {
  return c10::fmap(turns, [](const auto& turn) { return quantile(turn, 0.5); });
}

std::vector<Timing> time_in_turns(const std::vector<TimedWork>& works, const Pace& pace,
                                  const TimedWork& control, const ProgressCallback& progress) {
  std::vector<Timing> timings;
  for (const TimedWork& work : works) {
    for (int64_t i = 0; i < pace.warm_ups; ++i) work.run();
    timings.push_back({.items = work.items, .protocol = work.protocol});
  }
  const int64_t turns = pace.runs > 0 ? std::min(pace.runs, kMaxTurns) : kMaxTurns;
  const double budget = kBudgetMs * static_cast<double>(works.size());
  double spent = 0;
  for (int64_t turn = 0; turn < turns; ++turn) {
    if (pace.runs == 0 && turn >= kMinTurns && spent > budget) break;
    if (progress) progress({"Timing", turn, turns});
    const int64_t runs = (turn + 1) * pace.runs / turns - turn * pace.runs / turns;
    for (size_t step = 0; step < works.size(); ++step) {
      const size_t i = turn % 2 == 0 ? step : works.size() - 1 - step;
      timings[i].turns.push_back(take_turn(works[i], runs, spent));
    }
    const double control_ms = quantile(take_turn(control, kControlRuns, spent), 0.5);
    for (Timing& timing : timings) timing.control.push_back(control_ms);
  }
  if (progress) progress({"Timing", turns, turns});
  for (Timing& timing : timings)
    timing.protocol.update({{"runs", timing.runs().size()}, {"warm_ups", pace.warm_ups}});
  return timings;
}

nlohmann::json compare_speed(const Timing& reference, const Timing& timing, bool in_turns) {
  std::vector<double> before = log_medians(reference);
  const std::vector<double> after = log_medians(timing);
  if (in_turns) std::ranges::transform(before, after, before.begin(), std::minus());
  TrimmedMean gain(before);
  if (!in_turns) {
    const TrimmedMean own(after);
    gain.mean -= own.mean;
    // A model may be more sensitive to the machine's drift than the control workload is.
    const double drift = std::log(quantile(reference.control, 0.5) / quantile(timing.control, 0.5));
    gain.half_width = std::hypot(gain.half_width, own.half_width) + 2 * std::abs(drift);
  }
  const double low = std::exp(gain.mean - gain.half_width);
  const double high = std::exp(gain.mean + gain.half_width);
  const double margin = in_turns ? kMarginInTurns : kMarginApart;
  return {{"reference", reference.model},
          {"interleaved", in_turns},
          {"speedup", std::exp(gain.mean)},
          {"speedup_low", low},
          {"speedup_high", high},
          {"verdict", low > margin        ? "faster"
                      : high < 1 / margin ? "slower"
                                          : "no measurable difference"}};
}

}  // namespace torchsmash
