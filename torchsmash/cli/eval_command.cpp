#include <iostream>

#include "torchsmash/cli/inputs.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"
#include "torchsmash/hub/repository.h"

namespace torchsmash::cli {
namespace {

using nlohmann::json;

/// Equal for models that can be given the same tokens.
std::vector<int64_t> sample_ids(const Opened& opened) {
  return opened.language_model
             ? opened.language_model->tokenizer()->encode("One tokenizer, 12345 ways.\n")
             : std::vector<int64_t>();
}

std::vector<std::string> requested_metrics(const EvalArguments& arguments) {
  std::vector<std::string> metrics = arguments.metrics;
  for (std::string& name : metrics) name = find_metric(name).name;
  if (arguments.models.size() == 1 && std::ranges::count(metrics, "kl_divergence") > 0) {
    fail("kl_divergence compares later models with the first, so it needs two or more");
  }
  return metrics;
}

/// All that the data allows.
std::vector<std::string> default_metrics(const EvalArguments& arguments, const DataModule& data) {
  std::vector<std::string> metrics;
  if (data.batch(0).labels.defined()) metrics.emplace_back("perplexity");
  if (arguments.models.size() > 1) metrics.emplace_back("kl_divergence");
  metrics.insert(metrics.end(), {"latency", "disk_memory"});
  return metrics;
}

DataModule data_of(const DataArguments& arguments, const Opened& opened, const Common& common) {
  if (std::optional<DataModule> tensors = read_tensors(arguments, opened))
    return *std::move(tensors);
  return arguments.path
             ? read_text(arguments, *opened.language_model)
             : sample_text(arguments, *opened.language_model, {.progress = common.progress});
}

Task task_of(const EvalArguments& arguments, const std::vector<std::string>& metrics,
             const Opened& first, const Common& common) {
  const auto needs_data = [](const std::string& name) {
    return find_metric(name).needs != MetricEntry::Needs::kNothing;
  };
  if (!metrics.empty() && !arguments.data.path && std::ranges::none_of(metrics, needs_data))
    return Task(metrics);
  const DataModule data = data_of(arguments.data, first, common);
  return Task(metrics.empty() ? default_metrics(arguments, data) : metrics, data);
}

}  // namespace

void run_eval(const EvalArguments& arguments, const Common& common) {
  const std::vector<std::string> metrics = requested_metrics(arguments);
  // A mistyped path should not wait for the models before it.
  for (const std::string& source : arguments.models) {
    std::error_code absent;
    if (!std::filesystem::exists(source, absent)) hub::open_repository(source, {});
  }
  std::optional<EvaluationAgent> agent;
  std::vector<int64_t> first_ids;
  json results = json::array();
  for (const std::string& source : arguments.models) {
    Opened opened = open_model(source, arguments.method, common);
    opened.model.select_output(arguments.output);
    warn(opened.model.warnings());
    const std::vector<int64_t> ids = sample_ids(opened);
    if (!agent) {
      agent.emplace(task_of(arguments, metrics, opened, common), common.progress);
      first_ids = ids;
    } else if (!ids.empty() && !first_ids.empty() && ids != first_ids &&
               metrics != std::vector<std::string>{"disk_memory"}) {
      fail("'{}' and '{}' have different tokenizers; evaluate them in separate runs",
           arguments.models.front(), source);
    }
    const Evaluation evaluation = agent->evaluate(opened.model);
    results.push_back(evaluation.to_json());
    if (!common.json) std::cout << evaluation << std::flush;
  }
  if (common.json) print({{"models", results}});
}

}  // namespace torchsmash::cli
