// Interleaved benchmarking, for a machine whose speed drifts.
#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"

namespace torchsmash {

struct TimedWork {
  std::function<double()> run;  ///< Runs once, and returns the milliseconds of the timed part.
  int64_t items = 1;            ///< The number of samples or tokens in a run.
  nlohmann::json protocol = nlohmann::json::object();
};

struct Pace {
  int64_t warm_ups = 0;
  int64_t runs = 0;  ///< Zero means as many runs as fit in a few seconds.
};

/// Holds run times in milliseconds, grouped into turns. A turn is a block of consecutive runs of
/// one workload. Such runs are correlated, so errors are estimated from the spread between turns.
struct Timing {
  std::vector<std::vector<double>> turns;
  int64_t items = 1;
  nlohmann::json protocol;
  std::string model = {};
  std::vector<double> control = {};  ///< The control workload's time in each turn.

  std::vector<double> runs() const;
  std::vector<double> medians() const;
};

/// Gives each workload the same number of turns. After each round it runs the fixed workload
/// `control` a few times, to track the machine's speed.
std::vector<Timing> time_in_turns(const std::vector<TimedWork>& works, const Pace& pace,
                                  const TimedWork& control, const ProgressCallback& progress);

/// Returns the `speedup`, the bounds of its 99% confidence interval, and a `verdict`. `in_turns`
/// says that both timings come from the same call of `time_in_turns`.
nlohmann::json compare_speed(const Timing& reference, const Timing& timing, bool in_turns);

/// Returns the quantile at `share`, with linear interpolation.
double quantile(std::vector<double> values, double share);

}  // namespace torchsmash
