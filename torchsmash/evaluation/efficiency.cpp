// What a model costs: time and disk space.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <chrono>

#include "torchsmash/evaluation/metric.h"

namespace torchsmash {
namespace {

class Latency final : public Metric {
 public:
  std::optional<MetricResult> finish(const Trial& trial) override {
    constexpr int kWarmUps = 2;
    constexpr size_t kFewestRuns = 5;
    constexpr size_t kMostRuns = 100;
    constexpr double kBudgetMs = 2000;

    std::vector<at::Tensor> inputs;
    const auto time_call = [&] {
      inputs = trial.data.batch(0).inputs;
      const auto start = std::chrono::steady_clock::now();
      const c10::IValue output = trial.scope.run(inputs);
      // Fetching a value waits for a device to finish.
      if (output.isTensor() && !output.toTensor().is_cpu()) output.toTensor().sum().item();
      return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
          .count();
    };
    for (int i = 0; i < kWarmUps; ++i) time_call();
    std::vector<double> times;
    for (double spent = 0;
         times.size() < kFewestRuns || (times.size() < kMostRuns && spent < kBudgetMs);) {
      spent += times.emplace_back(time_call());
    }

    const at::Tensor all = at::tensor(times, at::kDouble);
    RunningMean spread;
    spread.add(all);
    constexpr double kMedianErrorRatio = 1.2533;  // sqrt(pi / 2), for normal noise.
    return MetricResult{.value = all.quantile(0.5).item<double>(),
                        .standard_error = kMedianErrorRatio * *spread.standard_error(),
                        .protocol = {{"p95", all.quantile(0.95).item<double>()},
                                     {"runs", times.size()},
                                     {"warm_ups", kWarmUps},
                                     {"threads", at::get_num_threads()},
                                     {"input_shape", inputs[0].sizes().vec()}}};
  }
};

class DiskMemory final : public Metric {
 public:
  std::optional<MetricResult> finish(const Trial& trial) override {
    const int64_t bytes = trial.model.disk_bytes();
    return MetricResult{.value = static_cast<double>(bytes) / 1e6, .protocol = {{"bytes", bytes}}};
  }
};

}  // namespace

std::unique_ptr<Metric> make_latency() { return std::make_unique<Latency>(); }
std::unique_ptr<Metric> make_disk_memory() { return std::make_unique<DiskMemory>(); }

}  // namespace torchsmash
