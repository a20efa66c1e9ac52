#include "torchsmash/evaluation/agent.h"

#include <algorithm>
#include <ostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/output_pass.h"
#include "torchsmash/evaluation/result_text.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {
namespace {

MetricResult completed(MetricResult result, const MetricInfo& info, const Model& model) {
  if (std::isnan(result.value)) fail("{} of {} is NaN", info.name, model.name());
  if (!std::isfinite(result.value + result.standard_error.value_or(0)))
    result.standard_error.reset();
  if (!result.protocol.is_object()) fail("the protocol of {} must be a JSON object", info.name);
  result.name = info.name;
  result.unit = info.unit;
  result.higher_is_better = info.higher_is_better;
  return result;
}

MetricResult measure(BaseMetric& metric, TimingSession& session, size_t index) {
  const Model& model = session.model(index);
  return naming_errors(fmt::format("{} of {}", metric.info().name, model.name()), [&] {
    if (const auto* measured = dynamic_cast<const SessionMetric*>(&metric))
      return measured->read(session, index);
    const InferenceScope scope(model);
    return metric.compute(model, session.data());
  });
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
        {"higher_is_better", metric.higher_is_better},
        {"protocol", metric.protocol}};
  }
  return {{"model", model}, {"metrics", results}};
}

std::ostream& operator<<(std::ostream& out, const Evaluation& evaluation) {
  std::vector<std::vector<std::string>> rows;
  rows.reserve(evaluation.metrics.size());
  for (const MetricResult& metric : evaluation.metrics)
    rows.push_back({"", metric.name, value_text(metric), metric.unit, protocol_text(metric)});
  return out << format_table({{evaluation.model}}) << format_table(rows);
}

struct EvaluationAgent::State {
  Task task;
  ProgressCallback progress;
  CacheOptions cache;
  std::shared_ptr<ReferenceOutputs> outputs = nullptr;
  TimingSession::Timings timings = {};
};

EvaluationAgent::EvaluationAgent(Task task, ProgressCallback progress, CacheOptions cache)
    : state_(
          std::make_unique<State>(State{std::move(task), std::move(progress), std::move(cache)})) {}

EvaluationAgent::EvaluationAgent(EvaluationAgent&&) noexcept = default;
EvaluationAgent& EvaluationAgent::operator=(EvaluationAgent&&) noexcept = default;
EvaluationAgent::~EvaluationAgent() = default;

Evaluation EvaluationAgent::evaluate(const Model& model) { return evaluate_together({model})[0]; }

std::vector<Evaluation> EvaluationAgent::evaluate_together(const std::vector<Model>& models) {
  if (models.empty()) return {};
  const Task& task = state_->task;
  // Only a call that succeeds may set the reference.
  std::shared_ptr<ReferenceOutputs> outputs = state_->outputs;
  if (outputs == nullptr) {
    outputs = std::make_shared<ReferenceOutputs>(
        ReferenceOutputs{models[0].name(), {state_->cache.memory_bytes, state_->cache.folder}});
  }
  TimingSession session(models, task.data(), state_->timings, state_->progress);
  std::vector<StatefulMetric*> stateful;
  for (const auto& metric : task.metrics()) {
    if (auto* fed = dynamic_cast<StatefulMetric*>(metric.get())) stateful.push_back(fed);
    if (is_timed(*metric)) session.time_first_calls();
  }
  std::vector<std::vector<std::optional<MetricResult>>> scores;
  scores.reserve(models.size());
  for (const Model& model : models)
    scores.push_back(score_outputs(model, task.data(), stateful, *outputs,
                                   Collectives(task.processes()), state_->progress));

  std::vector<Evaluation> evaluations;
  for (size_t i = 0; i < models.size(); ++i) {
    Evaluation& evaluation = evaluations.emplace_back(Evaluation{.model = models[i].name()});
    auto score = scores[i].begin();
    for (const auto& metric : task.metrics()) {
      auto* base = dynamic_cast<BaseMetric*>(metric.get());
      const std::optional<MetricResult> result =
          base == nullptr ? *score++ : measure(*base, session, i);
      if (result) evaluation.metrics.push_back(completed(*result, metric->info(), models[i]));
    }
  }
  state_->outputs = std::move(outputs);
  state_->timings = session.reference_timings();
  return evaluations;
}

}  // namespace torchsmash
