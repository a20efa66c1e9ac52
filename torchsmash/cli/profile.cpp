#include "torchsmash/cli/profile.h"

#include "torchsmash/analysis/op_profile.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/base/text.h"
#include "torchsmash/model/inference.h"

namespace torchsmash::cli {

nlohmann::json profile_of(const Model& model, const std::vector<at::Tensor>& inputs) {
  constexpr int kWarmUps = 2;
  constexpr double kMinMilliseconds = 1000;
  const InferenceScope scope(model);
  for (int i = 0; i < kWarmUps; ++i) scope.run(inputs);
  int runs = 0;
  const Stopwatch stopwatch;
  const std::vector<OpTime> times = profile_ops([&] {
    for (; runs == 0 || stopwatch.milliseconds() < kMinMilliseconds; ++runs) scope.run(inputs);
  });
  const double calls = runs;
  double rest = stopwatch.milliseconds() / calls;
  nlohmann::json profile = nlohmann::json::array();
  for (const auto& [op, count, seconds] : times) {
    profile.push_back({{"op", op},
                       {"calls", static_cast<double>(count) / calls},
                       {"ms", 1000 * seconds / calls}});
    rest -= 1000 * seconds / calls;
  }
  profile.push_back({{"op", "(between ops)"}, {"calls", 1}, {"ms", rest}});
  return profile;
}

std::string profile_table(const nlohmann::json& profile) {
  double total = 0;
  for (const nlohmann::json& row : profile) total += row["ms"].get<double>();
  std::vector<std::vector<std::string>> rows = {{"op", "calls", "ms", "share"}};
  for (const nlohmann::json& row : profile) {
    const auto milliseconds = row["ms"].get<double>();
    rows.push_back({row["op"], fmt::format("{:g}", row["calls"].get<double>()),
                    fmt::format("{:.3f}", milliseconds),
                    fmt::format("{:.1f}%", 100 * milliseconds / total)});
  }
  return format_table(rows);
}

}  // namespace torchsmash::cli
