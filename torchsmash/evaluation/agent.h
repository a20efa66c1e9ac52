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

/// One model's results.
struct Evaluation {
  std::string model;
  std::vector<MetricResult> metrics;

  bool contains(std::string_view metric) const;
  const MetricResult& operator[](std::string_view metric) const;
  nlohmann::json to_json() const;
};

std::ostream& operator<<(std::ostream& out, const Evaluation& evaluation);

/// What to measure, and on which data.
class Task {
 public:
  /// A metric's name and options as for `make_metric`, a named request such as
  /// "classification_quality", or a metric itself.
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

  /// Where a metric is asked for again with other options, the whole text names its results.
  explicit Task(const std::vector<std::string>& metrics, DataModule data = {});
  explicit Task(std::initializer_list<Request> metrics, DataModule data = {});
  explicit Task(const Request& request, DataModule data = {});

  Task& add(const Request& request);
  /// They split the batches of the stateful metrics among them. Each measures the others by itself.
  Task& set_processes(Processes processes);

  const std::vector<std::shared_ptr<Metric>>& metrics() const { return metrics_; }
  const DataModule& data() const { return data_; }
  const Processes& processes() const { return processes_; }

 private:
  void add_texts(const std::vector<std::string>& texts);
  void add_metric(std::shared_ptr<Metric> metric);

  std::vector<std::shared_ptr<Metric>> metrics_;
  std::vector<std::string> texts_;
  DataModule data_;
  Processes processes_;
};

/// Where the agent keeps the reference's outputs.
struct CacheOptions {
  int64_t memory_bytes = int64_t{512} << 20U;
  std::filesystem::path folder = {};  ///< For the rest; by default the temporary folder.
};

/// Measures models one after another, in eval mode, and leaves them as they were.
///
/// The first model is the reference of pairwise metrics, and gets no result for them itself. Its
/// outputs are kept, so it may be compressed in place or destroyed afterwards.
class EvaluationAgent {
 public:
  explicit EvaluationAgent(Task task, ProgressCallback progress = {}, CacheOptions cache = {});
  EvaluationAgent(EvaluationAgent&&) noexcept;
  EvaluationAgent& operator=(EvaluationAgent&&) noexcept;
  ~EvaluationAgent();

  Evaluation evaluate(const Model& model);

  /// Like `evaluate` on each, but they are timed in turns, so that a busy moment on the machine
  /// hits them all. That tells much smaller differences in speed.
  std::vector<Evaluation> evaluate_together(const std::vector<Model>& models);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace torchsmash
