// Measurements that several metrics share.
#pragma once

#include <map>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/evaluation/timing.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {

/// Holds the models that are benchmarked together, and caches their measurements.
class TimingSession {
 public:
  using Timings = std::map<std::string, Timing>;

  /// Prepares the work to time for one model. The work runs within the given scope.
  using Workload = std::function<TimedWork(const Model&, const InferenceScope&, const DataModule&)>;

  /// `reference` is empty if the first of `models` is the reference.
  TimingSession(std::vector<Model> models, DataModule data, Timings reference = {},
                ProgressCallback progress = {});

  const Model& model(size_t index) const { return models_[index]; }
  const DataModule& data() const { return data_; }

  /// Times each model's first call, so it must be called before anything else runs the models.
  void time_first_calls();
  double first_call_milliseconds(size_t index) const { return first_calls_.at(index); }

  /// Returns one model's timing. The first request for a `key` and a pace times all the models,
  /// interleaved. Each protocol except the reference's includes a comparison with the reference.
  const Timing& timing(size_t index, const std::string& key, const Pace& pace,
                       const Workload& workload);

  /// Calls `measure` on the first request for this model and `key`, and caches the result.
  const MetricResult& once(size_t index, const std::string& key,
                           const std::function<MetricResult()>& measure);

  const Timings& reference_timings() const { return reference_; }

 private:
  std::vector<Timing> time_all(const Pace& pace, const Workload& workload) const;

  std::vector<Model> models_;
  DataModule data_;
  Timings reference_;
  ProgressCallback progress_;
  std::vector<double> first_calls_;
  std::map<std::string, std::vector<Timing>> timings_;
  std::map<std::pair<size_t, std::string>, MetricResult> results_;
};

/// Returns the work of one forward call on the first batch.
TimedWork forward_work(const Model& model, const InferenceScope& scope, const DataModule& data);

/// Waits until the device has computed `tensor`.
void wait_for(const at::Tensor& tensor);

/// A metric whose value is read from a `TimingSession`.
class SessionMetric final : public BaseMetric {
 public:
  using Read = MetricResult (*)(TimingSession&, size_t model, const nlohmann::json& options);

  SessionMetric(const MetricInfo& info, nlohmann::json options, Read reader, bool is_timed = false)
      : BaseMetric(info),
        kind_(info.name),
        options_(std::move(options)),
        read_(reader),
        is_timed_(is_timed) {}

  /// Returns the metric's built-in name, even if it has been renamed.
  const std::string& kind() const { return kind_; }

  MetricResult compute(const Model& model, const DataModule& data) override;
  MetricResult read(TimingSession& session, size_t index) const {
    return read_(session, index, options_);
  }

 private:
  friend bool is_timed(const Metric& metric);

  std::string kind_;
  nlohmann::json options_;
  Read read_;
  bool is_timed_;
};

/// Returns whether the metric benefits from interleaved timing of the models.
bool is_timed(const Metric& metric);

}  // namespace torchsmash
