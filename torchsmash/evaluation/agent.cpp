#include "torchsmash/evaluation/agent.h"

#include <algorithm>
#include <ostream>

#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"

namespace torchsmash {
namespace {

using Needs = MetricEntry::Needs;

/// Whether the model ends in a softmax.
bool are_probabilities(const at::Tensor& scores) {
  const double tolerance = scores.element_size() < 4 ? 1e-2 : 1e-4;
  return scores.min().item<double>() >= 0 &&
         (scores.sum(-1, false, at::kDouble) - 1).abs().max().item<double>() < tolerance;
}

/// The logits that quality metrics score.
at::Tensor scores_of(const c10::IValue& output, const Model& model, int64_t batch) {
  const at::Tensor scores = select_output(model, output);
  if (!scores.is_floating_point() || scores.dim() == 0 || scores.numel() == 0) {
    fail("{} must return scores along the last axis of a float tensor", model.name());
  }
  if (scores.size(-1) == 1) {
    fail("{} returns one score a sample, but this metric needs one for each class", model.name());
  }
  // A class may be ruled out with -inf, but each position needs a finite best score.
  if (!scores.amax(-1).isfinite().all().item<bool>()) {
    fail("{} returns NaN or infinity on batch {}", model.name(), batch);
  }
  return are_probabilities(scores) ? scores.to(at::kFloat).log() : scores;
}

}  // namespace

bool Evaluation::contains(std::string_view metric) const {
  return std::ranges::find(metrics, metric, &MetricResult::name) != metrics.end();
}

const MetricResult& Evaluation::operator[](std::string_view metric) const {
  if (!contains(metric)) {
    fail(
        "{} has no result for '{}': the task lacks it, or it is pairwise and this is the reference",
        model, metric);
  }
  return *std::ranges::find(metrics, metric, &MetricResult::name);
}

nlohmann::json Evaluation::to_json() const {
  nlohmann::json results = nlohmann::json::object();
  for (const MetricResult& metric : metrics) {
    results[metric.name] = {
        {"value", metric.value},
        {"unit", metric.unit},
        {"stderr", metric.standard_error ? nlohmann::json(*metric.standard_error) : nullptr},
        {"protocol", metric.protocol}};
  }
  return {{"model", model}, {"metrics", results}};
}

std::ostream& operator<<(std::ostream& out, const Evaluation& evaluation) {
  std::vector<std::vector<std::string>> rows;
  for (const MetricResult& metric : evaluation.metrics) {
    std::vector<std::string> protocol;
    for (const auto& [key, value] : metric.protocol.items()) {
      protocol.push_back(value.is_number_float()
                             ? fmt::format("{}={:.4g}", key, value.get<double>())
                             : fmt::format("{}={}", key, value.dump()));
    }
    const auto& error = metric.standard_error;
    rows.push_back(
        {"", metric.name,
         fmt::format("{:.5g}{}", metric.value, error ? fmt::format(" ± {:.2g}", *error) : ""),
         metric.unit, fmt::format("{}", fmt::join(protocol, " "))});
  }
  return out << format_table({{evaluation.model}}) << format_table(rows);
}

Task::Task(const std::vector<std::string>& metrics, DataModule data) : data_(std::move(data)) {
  if (metrics.empty()) fail("the task names no metric");
  for (const std::string& name : metrics) {
    const MetricEntry& entry = find_metric(name);
    if (entry.needs != Needs::kNothing && data_.empty()) fail("{} needs data", entry.name);
    if (std::ranges::count(metrics_, entry.name) == 0) metrics_.emplace_back(entry.name);
  }
}

struct EvaluationAgent::State {
  Task task;
  ProgressCallback progress;
  std::vector<std::pair<const MetricEntry*, std::unique_ptr<Metric>>> metrics;
  bool has_reference = false;

  /// One pass over the data feeds every metric that scores outputs.
  void feed_outputs(const Trial& trial) const {
    std::vector<Metric*> scoring;
    for (const auto& [entry, metric] : metrics) {
      if (entry->needs == Needs::kOutputs) scoring.push_back(metric.get());
    }
    if (scoring.empty()) return;
    for (int64_t i = 0; i < trial.data.size(); ++i) {
      if (progress) progress({"Evaluating", i, trial.data.size()});
      const Batch batch = trial.data.batch(i);
      const at::Tensor scores = scores_of(trial.scope.run(batch.inputs), trial.model, i);
      for (Metric* metric : scoring) metric->update(batch, scores);
    }
    if (progress) progress({"Evaluating", trial.data.size(), trial.data.size()});
  }
};

EvaluationAgent::EvaluationAgent(Task task, ProgressCallback progress)
    : state_(std::make_unique<State>(State{std::move(task), std::move(progress)})) {
  for (const std::string& name : state_->task.metric_names()) {
    const MetricEntry& entry = find_metric(name);
    state_->metrics.emplace_back(&entry, entry.make());
  }
}

EvaluationAgent::EvaluationAgent(EvaluationAgent&&) noexcept = default;
EvaluationAgent& EvaluationAgent::operator=(EvaluationAgent&&) noexcept = default;
EvaluationAgent::~EvaluationAgent() = default;

Evaluation EvaluationAgent::evaluate(const Model& model) {
  const InferenceScope scope(model);
  const Trial trial{model, scope, state_->task.data(), !state_->has_reference};
  for (const auto& [entry, metric] : state_->metrics) metric->begin(trial);
  state_->feed_outputs(trial);
  Evaluation evaluation{.model = model.name()};
  for (const auto& [entry, metric] : state_->metrics) {
    std::optional<MetricResult> result = metric->finish(trial);
    if (!result) continue;
    result->name = entry->name;
    result->unit = entry->unit;
    evaluation.metrics.push_back(std::move(*result));
  }
  state_->has_reference = true;
  return evaluation;
}

}  // namespace torchsmash
