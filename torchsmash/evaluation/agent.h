#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/data/data_module.h"
#include "torchsmash/distributed/processes.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

/// Holds the metric results of one model.
struct Evaluation {
  std::string model;
  std::vector<MetricResult> metrics;

  bool contains(std::string_view metric) const;
  const MetricResult& operator[](std::string_view metric) const;
  nlohmann::json to_json() const;
};

std::ostream& operator<<(std::ostream& out, const Evaluation& evaluation);

/// Names the metrics to compute and the data to compute them on.
class Task {
 public:
  /// A request is a metric's name and options as for `make_metric`, the name of a group of metrics
  /// such as "classification_quality", or a metric object.
  class Request {
   public:
    template <std::convertible_to<std::string_view> Text>
    Request(const Text& text) : text_(text) {}

    template <std::derived_from<Metric> M>
    Request(std::shared_ptr<M> metric) : metric_(std::move(metric)) {}

   private:
    friend class Task;
    std::string text_;
    std::shared_ptr<Metric> metric_;
  };

  /// If a metric is requested twice with different options, the full text of the request names its
  /// result.
  explicit Task(const std::vector<std::string>& metrics, DataModule data = {});
  explicit Task(std::initializer_list<Request> metrics, DataModule data = {});
  explicit Task(const Request& request, DataModule data = {});

  Task& add(const Request& request);
  /// The processes split the batches of the stateful metrics among them. Each process computes the
  /// other metrics on its own.
  Task& set_processes(Processes processes);

  const std::vector<std::shared_ptr<Metric>>& metrics() const { return metrics_; }
  const DataModule& data() const { return data_; }
  const Processes& processes() const { return processes_; }

 private:
  void add_text(const std::string& request);
  void add_metric(std::shared_ptr<Metric> metric);

  std::vector<std::shared_ptr<Metric>> metrics_;
  std::vector<std::string> texts_;
  DataModule data_;
  Processes processes_;
};

/// Says where the agent caches the outputs of the reference model.
struct CacheOptions {
  int64_t memory_bytes = int64_t{512} << 20U;
  /// Outputs beyond `memory_bytes` spill to this folder, by default the temporary one.
  std::filesystem::path folder = {};
};

/// Evaluates models one after another, in eval mode, and leaves them unchanged.
///
/// The first model is the reference for pairwise metrics, and gets no result for them itself. Its
/// outputs are cached, so it may be compressed in place or destroyed afterwards.
class EvaluationAgent {
 public:
  explicit EvaluationAgent(Task task, ProgressCallback progress = {}, CacheOptions cache = {});
  EvaluationAgent(EvaluationAgent&&) noexcept;
  EvaluationAgent& operator=(EvaluationAgent&&) noexcept;
  ~EvaluationAgent();

  Evaluation evaluate(const Model& model);

  /// Evaluates each model, but interleaves their timed runs so that load on the machine affects
  /// them all alike. This resolves much smaller differences in speed than `evaluate` does.
  std::vector<Evaluation> evaluate_together(const std::vector<Model>& models);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace torchsmash
