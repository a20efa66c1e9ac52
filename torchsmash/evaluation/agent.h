#pragma once

#include <nlohmann/json.hpp>

#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"
#include "torchsmash/progress.h"

namespace torchsmash {

struct MetricResult {
  std::string name;
  double value = 0;
  std::string unit;
  std::optional<double> standard_error;
  nlohmann::json protocol = nlohmann::json::object();  ///< How the value was measured.
};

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
  /// `metrics` are among `perplexity`, `kl_divergence`, `latency` and `disk_memory`. All but the
  /// last need data.
  explicit Task(const std::vector<std::string>& metrics, DataModule data = {});

  const std::vector<std::string>& metric_names() const { return metrics_; }
  const DataModule& data() const { return data_; }

 private:
  std::vector<std::string> metrics_;
  DataModule data_;
};

/// Measures models one after another, in eval mode, and leaves them as they were.
///
/// The first model is the reference of pairwise metrics, and gets no result for them itself. Its
/// outputs are kept, so it may be compressed in place or destroyed afterwards.
class EvaluationAgent {
 public:
  explicit EvaluationAgent(Task task, ProgressCallback progress = {});
  EvaluationAgent(EvaluationAgent&&) noexcept;
  EvaluationAgent& operator=(EvaluationAgent&&) noexcept;
  ~EvaluationAgent();

  Evaluation evaluate(const Model& model);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace torchsmash
