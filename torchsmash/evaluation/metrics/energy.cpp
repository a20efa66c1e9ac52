#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/evaluation/energy_meter.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/evaluation/running_mean.h"
#include "torchsmash/evaluation/timing_session.h"

namespace torchsmash {
namespace {

using nlohmann::json;

MetricResult measure_energy(const Model& model, const DataModule& data, const json& options) {
  constexpr int kIntervals = 5;
  constexpr double kIntervalMs = 300;  // NVML's counter moves only every 100 ms.
  constexpr double kJoulesInKwh = 3.6e6;
  const EnergyMeter meter(options.at("powercap").get<std::string>(),
                          options.at("watts").get<double>(),
                          device_of(model).is_cuda() || data.batch(0).inputs[0].is_cuda());
  const InferenceScope scope(model);
  const TimedWork work = forward_work(model, scope, data);
  for (int i = 0; i < 3; ++i) work.run();
  std::vector<double> intervals;
  int64_t all_runs = 0;
  for (int i = 0; i < kIntervals; ++i) {
    int64_t runs = 0;
    const double joules = meter.joules_of([&] {
      for (const Stopwatch watch; runs == 0 || watch.milliseconds() < kIntervalMs; ++runs)
        work.run();
    });
    intervals.push_back(joules / kJoulesInKwh / static_cast<double>(runs));
    all_runs += runs;
  }
  MetricResult result = mean_of(intervals);
  result.protocol = work.protocol;
  result.protocol.update({{"per", "call"},
                          {"runs", all_runs},
                          {"source", meter.source()},
                          {"estimated", meter.is_estimate()}});
  return result;
}

MetricResult energy_consumed(TimingSession& session, size_t index, const json& options) {
  const std::string key = fmt::format("energy {} {}", options.at("watts").get<double>(),
                                      options.at("powercap").get<std::string>());
  return session.once(
      index, key, [&] { return measure_energy(session.model(index), session.data(), options); });
}

MetricResult co2_emissions(TimingSession& session, size_t index, const json& options) {
  MetricResult result = energy_consumed(session, index, options);
  const auto grams = options.at("grams_per_kwh").get<double>();
  result.value *= grams / 1000;
  *result.standard_error *= grams / 1000;
  result.protocol.update({{"grams_per_kwh", grams}, {"estimated", true}});
  return result;
}

}  // namespace

MetricEntries energy_metrics() {
  const Option watts{"watts", 10.0, "for each busy core, where RAPL cannot be read", {}, 0, 1000};
  const Option powercap{"powercap", "/sys/class/powercap", "the folder with RAPL's counters"};
  const Option grams{"grams_per_kwh", 475.0, "CO2 of the grid's electricity", {}, 0, 10000};
  return {{{"energy_consumed", "kWh"},
           "energy of a call on the first batch",
           {watts, powercap},
           maker<SessionMetric>(energy_consumed)},
          {{"co2_emissions", "kgCO2e"},
           "energy of a call times the grid's carbon intensity",
           {watts, powercap, grams},
           maker<SessionMetric>(co2_emissions)}};
}

}  // namespace torchsmash
