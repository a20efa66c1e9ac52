#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace torchsmash::benchmarks {

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

inline double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Standing {
  double seconds = 0;  ///< The median.
  double ratio = 0;    ///< The median, over rounds, of its time by the first contender's.
};

/// Runs the contenders, which return their seconds, in turns, so that noise hits them alike.
inline std::vector<Standing> interleave(const std::vector<std::function<double()>>& contenders,
                                        int rounds) {
  for (const auto& warm_up : contenders) warm_up();
  std::vector<std::vector<double>> times(contenders.size());
  std::vector<std::vector<double>> ratios(contenders.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      times[i].push_back(contenders[i]());
      ratios[i].push_back(times[i].back() / times[0].back());
    }
  }
  std::vector<Standing> standings;
  standings.reserve(contenders.size());
  for (size_t i = 0; i < contenders.size(); ++i)
    standings.push_back({median(times[i]), median(ratios[i])});
  return standings;
}

}  // namespace torchsmash::benchmarks
