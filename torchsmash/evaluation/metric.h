// The metric interfaces, and the registry through which a program adds its own metrics.
#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

struct MetricResult {
  std::string name;
  double value = 0;
  std::string unit;
  std::optional<double> standard_error;
  nlohmann::json protocol = nlohmann::json::object();  ///< Records how the value was measured.
  bool higher_is_better = false;
};

/// Describes a metric. The agent copies the name, unit and direction into each result.
struct MetricInfo {
  std::string name;
  std::string unit;
  bool higher_is_better = false;
  bool needs_data = true;
};

/// The common base class. A metric derives from either `BaseMetric` or `StatefulMetric`.
class Metric {
 public:
  Metric(const Metric&) = delete;
  Metric& operator=(const Metric&) = delete;
  virtual ~Metric() = default;

  const MetricInfo& info() const { return info_; }
  void set_name(std::string name) { info_.name = std::move(name); }

 private:
  friend class BaseMetric;
  friend class StatefulMetric;
  explicit Metric(MetricInfo info) : info_(std::move(info)) {}

  MetricInfo info_;
};

/// A metric that inspects or runs the model on its own. The agent calls it in eval mode without
/// gradients.
class BaseMetric : public Metric {
 public:
  explicit BaseMetric(MetricInfo info) : Metric(std::move(info)) {}

  virtual MetricResult compute(const Model& model, const DataModule& data) = 0;
};

/// A metric that is updated with every batch of the agent's single pass over the data.
///
/// Its call type names the two arguments of `update`: `x` is the first input, `y` the output and
/// `gt` the labels, as in `y_gt`, `gt_y`, `x_gt`, `gt_x`, `x_y`, `y_x` and `y`. `pairwise_y_gt`
/// passes the reference's output and then this model's, and `pairwise_gt_y` the reverse.
class StatefulMetric : public Metric {
 public:
  explicit StatefulMetric(MetricInfo info, std::string_view call_type = "y_gt");

  const std::string& call_type() const { return call_type_; }
  bool is_pairwise() const { return call_type_.starts_with("pairwise"); }

  /// Sets the call type. It also accepts `single` and `pairwise`, which convert the current type to
  /// that mode.
  void set_call_type(std::string_view call_type);

  /// Clears the state. The agent calls it before each model.
  virtual void reset() = 0;

  /// Accumulates one batch, and must modify neither tensor. With the call type `y`, `second` is
  /// undefined.
  virtual void update(const at::Tensor& first, const at::Tensor& second) = 0;

  virtual MetricResult compute() = 0;

  /// Reduces the reference's output for one of `batches` batches to what a pairwise metric needs.
  /// The agent caches the result, and passes it to `update` in place of that output.
  virtual at::Tensor summarize(const at::Tensor& reference, int64_t /*batches*/) {
    return reference;
  }

  /// These two support distributed evaluation. Each process sees some of the batches and returns
  /// its `state`. Each is then `reset`, and merges all states in batch order. By default both
  /// throw.
  virtual std::vector<at::Tensor> state() const;
  virtual void merge(const std::vector<at::Tensor>& other);

 private:
  std::string call_type_;
};

class RunningMean;

/// A metric that averages a score over all samples, and reports its standard error.
class MeanMetric : public StatefulMetric {
 public:
  explicit MeanMetric(MetricInfo info, std::string_view call_type = "y_gt");
  ~MeanMetric() override;

  /// Returns one or more finite values for each sample, with the samples along the first axis.
  virtual at::Tensor score(const at::Tensor& first, const at::Tensor& second) = 0;

  void reset() override;
  void update(const at::Tensor& first, const at::Tensor& second) override;
  MetricResult compute() override;
  std::vector<at::Tensor> state() const override;
  void merge(const std::vector<at::Tensor>& other) override;

 private:
  std::unique_ptr<RunningMean> mean_;
};

/// Creates a metric from the options that follow its name, except `name` and `call_type`.
using MetricFactory = std::function<std::shared_ptr<Metric>(const nlohmann::json& options)>;

/// Registers a metric so that tasks can request it by name. The name must be new.
void register_metric(std::string_view name, MetricFactory make);

/// Creates a metric from its name and options, as in "accuracy:k=5" or "mse:call_type=single".
std::shared_ptr<Metric> make_metric(std::string_view request);

}  // namespace torchsmash
