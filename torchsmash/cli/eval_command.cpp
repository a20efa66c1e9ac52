#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/cli/fresh_memory.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/cli/script_outputs.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/report/summary.h"

namespace torchsmash::cli {
namespace {

/// Tokenizes a fixed text. Models that can share tokenized data give the same ids.
std::vector<int64_t> sample_ids(const Opened& opened) {
  return opened.language_model
             ? opened.language_model->tokenizer()->encode("One tokenizer, 12345 ways.\n")
             : std::vector<int64_t>();
}

/// Rejoins a metric's options, because the argument parser splits at every comma.
std::vector<std::string> rejoined(const std::vector<std::string>& parts) {
  std::vector<std::string> requests;
  for (const std::string& part : parts) {
    if (!requests.empty() && part.find('=') < part.find(':')) {
      requests.back() += (requests.back().find(':') == std::string::npos ? ':' : ',') + part;
    } else {
      requests.push_back(part);
    }
  }
  return requests;
}

/// Chooses the metrics that suit the data, the output and the number of models.
std::vector<std::string> default_metrics(const EvalArguments& arguments, const DataModule& data,
                                         const ScriptOutputs& outputs) {
  const at::Tensor labels = data.batch(0).labels;
  std::vector<std::string> metrics;
  if (labels.defined() && labels.is_floating_point()) {
    metrics.emplace_back("mse:call_type=single");
  } else if (labels.defined() && outputs.kind != OutputKind::kValues) {
    metrics.emplace_back(outputs.kind == OutputKind::kTokenScores ? "perplexity" : "accuracy");
  } else if (labels.defined()) {
    warn(
        {"the labels are not scored, as they do not show that the output is class scores; "
         "--class-axis says that it is"});
  }
  if (arguments.models.size() > 1) {
    if (outputs.kind == OutputKind::kTokenScores || outputs.kind == OutputKind::kClassScores)
      metrics.emplace_back("kl_divergence");
    if (outputs.kind != OutputKind::kValues) metrics.emplace_back("top1_agreement");
    metrics.insert(metrics.end(), {"cosine_similarity", "sqnr"});
  }
  metrics.insert(metrics.end(), {"latency", "disk_memory"});
  return metrics;
}

DataModule data_of(const DataArguments& arguments, const Opened& opened, const Common& common) {
  if (std::optional<DataModule> samples = read_samples(arguments, opened, common))
    return *std::move(samples);
  return arguments.path
             ? read_text(arguments, *opened.language_model, common)
             : sample_text(arguments, *opened.language_model, {.progress = common.progress});
}

using Metrics = std::vector<std::shared_ptr<Metric>>;

/// Refuses bad requests before any model or data is read.
Metrics make_metrics(const std::vector<std::string>& requests, const EvalArguments& arguments,
                     const Common& common) {
  if (requests.empty()) return {};
  Metrics metrics = Task(requests, DataModule::from_tokens({0, 0})).metrics();
  for (std::shared_ptr<Metric>& metric : metrics) {
    const auto* stateful = dynamic_cast<const StatefulMetric*>(metric.get());
    if (stateful != nullptr && stateful->is_pairwise() && arguments.models.size() == 1)
      fail("{} compares later models with the first, so it needs two or more, or call_type=single",
           metric->info().name);
    const auto* measured = dynamic_cast<const SessionMetric*>(metric.get());
    if (measured != nullptr && measured->kind() == "inference_memory" &&
        chosen_device(common).is_cpu()) {
      if (common.dtype)
        fail("inference_memory on the CPU is measured in float32, so it takes no --dtype");
      metric = std::make_shared<FreshMemory>(metric->info(), arguments.method, common.libraries);
    }
  }
  return metrics;
}

/// Returns nothing if this process has no work. Only rank 0 measures speed, size and memory.
std::optional<Task> task_of(Metrics metrics, const DataModule& data, const Processes& processes) {
  if (processes.rank() > 0)
    std::erase_if(metrics,
                  [](const auto& one) { return dynamic_cast<BaseMetric*>(one.get()) != nullptr; });
  if (metrics.empty()) return std::nullopt;
  Task task(metrics[0], data);
  for (const auto& metric : std::span(metrics).subspan(1)) task.add(metric);
  return task.set_processes(processes);
}

Opened open_scored(const std::string& source, const EvalArguments& arguments,
                   const Common& common) {
  Opened opened = open_model(source, arguments.method, common);
  opened.model.select_output(arguments.output);
  opened.model.set_class_axis(opened.language_model ? -1 : arguments.class_axis);
  warn(opened.model.warnings());
  return opened;
}

}  // namespace

void run_eval(const EvalArguments& arguments, const Common& common) {
  const Processes processes = join_processes(common);
  const bool reports = processes.rank() == 0;
  Metrics metrics = make_metrics(rejoined(arguments.metrics), arguments, common);
  if (reports) check_reports(arguments.reports, arguments.models, files_of(arguments.data), common);
  // A mistyped path should fail now, and not after the models before it have been evaluated.
  for (const std::string& source : arguments.models) {
    std::error_code absent;
    if (!std::filesystem::exists(source, absent)) hub::open_repository(source, {});
  }
  const bool shows_layers = std::ranges::count(arguments.reports, "html", report_format) > 0;
  std::optional<Opened> first = open_scored(arguments.models[0], arguments, common);
  const bool uses_data = metrics.empty() || std::ranges::any_of(metrics, [](const auto& metric) {
                           return metric->info().needs_data;
                         });
  const DataModule data = uses_data || arguments.data.path
                              ? data_of(arguments.data, *first, common).test()
                              : DataModule();
  const ScriptOutputs outputs =
      uses_data ? try_first_model(arguments, data, common) : ScriptOutputs();
  const bool scores_others = reports && metrics.empty() && arguments.models.size() > 1;
  OtherOutputs others(scores_others ? outputs.others : std::vector<std::string>(), data);
  if (metrics.empty())
    metrics = make_metrics(default_metrics(arguments, data, outputs), arguments, common);
  const std::optional<Task> task = task_of(metrics, data, processes);
  if (!task) return;
  const std::vector<int64_t> first_ids = sample_ids(*first);
  // Interleaved timing needs all models at once. Otherwise only one is in memory at a time.
  const bool holds_all =
      std::ranges::any_of(task->metrics(), [](const auto& metric) { return is_timed(*metric); });
  EvaluationAgent agent(*task, common.progress);
  EvaluationReport report;
  std::vector<Model> models;
  for (const std::string& source : arguments.models) {
    const Opened opened =
        first ? *std::exchange(first, std::nullopt) : open_scored(source, arguments, common);
    const std::vector<int64_t> ids = sample_ids(opened);
    if (uses_data && !ids.empty() && !first_ids.empty() && ids != first_ids) {
      fail("'{}' and '{}' have different tokenizers; evaluate them in separate runs",
           arguments.models.front(), source);
    }
    models.push_back(opened.model);
    if (holds_all && models.size() < arguments.models.size()) continue;
    std::vector<Evaluation> evaluations = agent.evaluate_together(models);
    for (size_t i = 0; reports && i < models.size(); ++i) {
      others.add_to(evaluations[i], models[i]);
      report.models.push_back({evaluations[i], shows_layers ? inspect(models[i]) : SmashReport()});
      if (!common.json) std::cout << evaluations[i] << std::flush;
    }
    models.clear();
  }
  if (!reports) return;
  if (common.json) print(report.to_json());
  if (!common.json && report.models.size() > 1) std::cout << '\n' << report;
  for (const std::string& path : arguments.reports) report.save(path);
}

}  // namespace torchsmash::cli
