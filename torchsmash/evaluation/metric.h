#pragma once

#include <cmath>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "torchsmash/evaluation/agent.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {

/// The evaluation of one model.
struct Trial {
  const Model& model;
  const InferenceScope& scope;
  const DataModule& data;
  bool is_reference = false;
};

/// One instance serves all the models of an agent.
class Metric {
 public:
  virtual ~Metric() = default;

  virtual void begin(const Trial& /*trial*/) {}

  /// Gets each batch in order, with its finite output, if the metric's entry asks for outputs.
  virtual void update(const Batch& /*batch*/, const at::Tensor& /*output*/) {}

  /// The agent adds the name and the unit. Nothing for the reference of a pairwise metric.
  virtual std::optional<MetricResult> finish(const Trial& trial) = 0;
};

struct MetricEntry {
  enum class Needs { kNothing, kData, kOutputs };

  std::string_view name;
  std::string_view unit;
  std::string_view summary;
  Needs needs;
  std::unique_ptr<Metric> (*make)();
};

std::span<const MetricEntry> metric_table();
const MetricEntry& find_metric(std::string_view name);

std::unique_ptr<Metric> make_perplexity();
std::unique_ptr<Metric> make_kl_divergence();
std::unique_ptr<Metric> make_latency();
std::unique_ptr<Metric> make_disk_memory();

/// The mean of a stream of values, and its standard error if they are independent.
class RunningMean {
 public:
  void add(const at::Tensor& values);

  int64_t count() const { return count_; }
  double mean() const { return sum_ / static_cast<double>(count_); }
  std::optional<double> standard_error() const;

 private:
  int64_t count_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

/// Scores [..., classes] as float32 log-probabilities [positions, classes] on the CPU.
at::Tensor log_probabilities(const at::Tensor& scores);

}  // namespace torchsmash
