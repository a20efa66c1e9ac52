// Measurements that several metrics share.
#pragma once

#include <map>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/evaluation/timing.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {

/// The models that are measured together, and what has been measured of them.
class TimingSession {
 public:
  using Timings = std::map<std::string, Timing>;

  /// Prepares one model's work, which runs in the scope.
  using Workload = std::function<TimedWork(const Model&, const InferenceScope&, const DataModule&)>;

  /// `reference` is empty if the first of `models` is the reference.
  TimingSession(std::vector<Model> models, DataModule data, Timings reference = {},
                ProgressCallback progress = {});

  const Model& model(size_t index) const { return models_[index]; }
  const DataModule& data() const { return data_; }

  /// Must come before anything else runs the models.
  void time_first_calls();
  double first_call_milliseconds(size_t index) const { return first_calls_.at(index); }

  /// The first request for a `key` and a pace times all the models, in turns. Each but the
  /// reference has its comparison with that in its protocol.
  const Timing& timing(size_t index, const std::string& key, const Pace& pace,
                       const Workload& workload);

  /// Measures only at the first request for this model and `key`.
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

/// One call of the model on the first batch.
TimedWork forward_work(const Model& model, const InferenceScope& scope, const DataModule& data);

/// Waits until the device has computed `tensor`.
void wait_for(const at::Tensor& tensor);

/// A metric that is read off a bench.
class SessionMetric final : public BaseMetric {
 public:
  using Read = MetricResult (*)(TimingSession&, size_t model, const nlohmann::json& options);

  SessionMetric(const MetricInfo& info, nlohmann::json options, Read reader, bool is_timed = false)
      : BaseMetric(info),
        kind_(info.name),
        options_(std::move(options)),
        read_(reader),
        is_timed_(is_timed) {}

  /// Its name in the table, whatever it is called now.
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

/// Whether the metric gains from timing models in turns.
bool is_timed(const Metric& metric);

}  // namespace torchsmash
