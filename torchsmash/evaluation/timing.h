// Timing on a machine whose speed drifts.
#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"

namespace torchsmash {

struct TimedWork {
  std::function<double()> run;  ///< Returns the milliseconds that count.
  int64_t items = 1;            ///< Samples or tokens in a run.
  nlohmann::json protocol = nlohmann::json::object();
};

struct Pace {
  int64_t warm_ups = 0;
  int64_t runs = 0;  ///< Zero for as many as a few seconds allow.
};

/// Milliseconds of runs, in the turns that they were made in. Runs that are close in time are
/// alike, so errors come from the spread of whole turns.
struct Timing {
  std::vector<std::vector<double>> turns;
  int64_t items = 1;
  nlohmann::json protocol;
  std::string model = {};
  std::vector<double> yardstick = {};  ///< Its time in each turn.

  std::vector<double> runs() const;
  std::vector<double> medians() const;
};

/// Gives each work the same number of turns, and runs `yardstick` a few times after each round.
std::vector<Timing> time_in_turns(const std::vector<TimedWork>& works, const Pace& pace,
                                  const TimedWork& yardstick, const ProgressCallback& progress);

/// `speedup`, the ends of its 99% interval, and a `verdict`. With `in_turns`, both come from one
/// call of `time_in_turns`.
nlohmann::json compare_speed(const Timing& reference, const Timing& timing, bool in_turns);

/// Interpolates between neighbours.
double quantile(std::vector<double> values, double share);

}  // namespace torchsmash
