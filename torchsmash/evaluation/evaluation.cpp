#include <algorithm>
#include <ostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/agent.h"
#include "torchsmash/evaluation/result_text.h"

namespace torchsmash {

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

}  // namespace torchsmash
