#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/cli/exporter.h"
#include "torchsmash/cli/fresh_memory.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/cli/profile.h"
#include "torchsmash/evaluation/metrics/speech.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/report/summary.h"

namespace torchsmash::cli {
namespace {

enum class OutputKind { kValues, kClasses, kClassScores, kTokenScores, kSpeech };

/// Describes the outputs of a TorchScript model, which may have any structure.
struct ScriptOutputs {
  OutputKind kind = OutputKind::kTokenScores;  ///< The kind of the output that is scored.
  /// The paths of the other float tensors in the output. It is empty if one output was selected.
  std::vector<std::string> others;
};

OutputKind kind_of(const Model& model, const Batch& batch, Output output) {
  at::Tensor& values = output.values;
  if (!values.is_floating_point()) return OutputKind::kClasses;
  const at::Tensor& first = batch.inputs[0];
  // A model may have squeezed away a batch axis of size 1.
  if (values.dim() == 1 && first.dim() > 0 && first.size(0) == 1) values = values.unsqueeze(0);
  const std::optional<int64_t> axis = known_class_axis(model, batch, output);
  if (!axis) return OutputKind::kValues;
  const bool scores_tokens = !first.is_floating_point() && values.dim() == 3 &&
                             first.max().item<int64_t>() < values.size(*axis);
  return scores_tokens ? OutputKind::kTokenScores : OutputKind::kClassScores;
}

/// Calls the first model twice on the first batch, and warns if the results differ. It uses a copy,
/// because the model's own first call is timed later. For a language model it returns the defaults.
ScriptOutputs try_first_model(const EvalArguments& arguments, const DataModule& data,
                              const Common& common) {
  std::optional<Model> program =
      data.empty() ? std::nullopt : open_program(arguments.models[0], arguments.method, common);
  if (!program) return {};
  Model& model = *program;
  model.select_output(arguments.output);
  model.set_class_axis(arguments.class_axis);
  const InferenceScope scope(model);
  const c10::IValue output = scope.run(data.batch(0).inputs);
  const at::Tensor scored = select_output(model, output);
  ScriptOutputs found{.kind = kind_of(model, data.batch(0), selected_output(model, output))};
  for (const auto& [path, tensor] : tensors_in(output)) {
    if (arguments.output.empty() && tensor.is_floating_point() && !tensor.is_same(scored))
      found.others.push_back(path);
  }

  const at::Tensor first =
      selected_output(model, output).values.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  const at::Tensor second =
      selected_output(model, scope.run(data.batch(0).inputs)).values.to(at::kDouble);
  // The optimizer may fuse ops for the second call, which then rounds differently.
  const double tolerance = scored.element_size() < 4 ? 1e-2 : 1e-4;
  if (first.sizes() != second.sizes() ||
      (first - second).norm().gt(tolerance * first.norm()).item<bool>()) {
    warn(
        {fmt::format("{} gives two results for the same input, so it is random or keeps state, "
                     "and its scores include that; if it was traced, trace it again in eval mode",
                     model.name())});
  }
  return found;
}

/// Adds the SQNR of each unscored output to the results of later models, on a subset of batches.
class OtherOutputs {
 public:
  OtherOutputs(const std::vector<std::string>& paths, const DataModule& data) {
    constexpr int64_t kMaxBatches = 32;  // Each output takes a pass of its own.
    for (const std::string& path : paths) {
      const std::shared_ptr<Metric> metric = make_metric("sqnr");
      metric->set_name(fmt::format("sqnr[{}]", path));
      agents_.emplace_back(path, EvaluationAgent(Task(metric, data.spread(kMaxBatches))));
    }
  }

  /// Call this for each model in order. An output that is missing or cannot be scored gets a
  /// warning.
  void add_to(Evaluation& evaluation, Model model) {
    for (auto agent = agents_.begin(); agent != agents_.end();) {
      model.select_output(agent->first);
      try {
        std::ranges::move(agent->second.evaluate(model).metrics,
                          std::back_inserter(evaluation.metrics));
        ++agent;
      } catch (const Error& error) {
        warn({fmt::format("the output {:?} is left out: {}", agent->first, error.what())});
        agent = agents_.erase(agent);
      }
    }
  }

 private:
  std::vector<std::pair<std::string, EvaluationAgent>> agents_;
};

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
  if (outputs.kind == OutputKind::kSpeech) {
    if (labels.defined() || arguments.models.size() > 1) metrics.emplace_back("wer");
  } else if (labels.defined() && labels.is_floating_point()) {
    metrics.emplace_back("mse:call_type=single");
  } else if (labels.defined() && outputs.kind != OutputKind::kValues) {
    metrics.emplace_back(outputs.kind == OutputKind::kTokenScores ? "perplexity" : "accuracy");
  } else if (labels.defined()) {
    warn(
        {"the labels are not scored, as they do not show that the output is class scores; "
         "--class-axis says that it is"});
  }
  if (arguments.models.size() > 1) {
    if (outputs.kind != OutputKind::kValues && outputs.kind != OutputKind::kClasses)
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
      metric = std::make_shared<FreshMemory>(metric->info(), arguments.method, common);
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

/// Beside a program, a language model is exported too if it is to read text, for which the program
/// may have no tokenizer. So is a speech model, whose program is its encoder alone.
void export_if_needed(Exporter& exporter, EvalArguments& arguments, Common& common) {
  const bool has_program = std::ranges::any_of(arguments.models, is_pt2_file);
  const bool needs_tensors = has_program && is_published(arguments.models[0]) &&
                             arguments.data.path && !hub::is_tensor_file(*arguments.data.path);
  for (const std::string& source : arguments.models) {
    const bool is_exported = has_program && is_published(source) &&
                             (needs_tensors || hub::is_speech_model(source, common.progress));
    if (is_exported || needs_python(source, common))
      exporter.add(source, arguments.data, std::nullopt, common);
  }
}

Opened open_scored(const std::string& source, const EvalArguments& arguments,
                   const Common& common) {
  Opened opened = open_model(source, arguments.method, common);
  opened.model.select_output(arguments.output);
  opened.model.set_class_axis(opened.language_model || opened.speech_model ? -1
                                                                           : arguments.class_axis);
  warn(opened.model.warnings());
  return opened;
}

}  // namespace

void run_eval(EvalArguments arguments, Common common) {
  const Processes processes = join_processes(common);
  const bool reports = processes.rank() == 0;
  if (arguments.profile && !chosen_device(common).is_cpu())
    fail("--profile times ops on the CPU only");
  Metrics metrics = make_metrics(rejoined(arguments.metrics), arguments, common);
  if (reports) check_reports(arguments.reports, arguments.models, files_of(arguments.data), common);
  // A mistyped path should fail now, and not after the models before it have been evaluated.
  for (const std::string& source : arguments.models) {
    std::error_code absent;
    if (!std::filesystem::exists(source, absent)) hub::open_repository(source, {});
  }
  Exporter exporter;
  export_if_needed(exporter, arguments, common);
  const bool shows_layers = std::ranges::count(arguments.reports, "html", report_format) > 0;
  Common of_reference = common;
  if (arguments.models.size() > 1) of_reference.kv_bits.reset();
  std::optional<Opened> first = open_scored(arguments.models[0], arguments, of_reference);
  const bool uses_data =
      arguments.profile || metrics.empty() ||
      std::ranges::any_of(metrics, [](const auto& metric) { return metric->info().needs_data; });
  const DataModule data = uses_data || arguments.data.path
                              ? data_of(arguments.data, *first, common).test()
                              : DataModule();
  const ScriptOutputs outputs = first->speech_model ? ScriptOutputs{.kind = OutputKind::kSpeech}
                                : uses_data         ? try_first_model(arguments, data, common)
                                                    : ScriptOutputs();
  const bool scores_others = reports && metrics.empty() && arguments.models.size() > 1;
  OtherOutputs others(scores_others ? outputs.others : std::vector<std::string>(), data);
  if (metrics.empty())
    metrics = make_metrics(default_metrics(arguments, data, outputs), arguments, common);
  for (const std::shared_ptr<Metric>& metric : metrics) {
    if (arguments.models.size() == 1 && first->speech_model &&
        compares_with_first_transcripts(*metric, data))
      fail(
          "{} needs a second model to compare with the first, unless it scores the transcripts in "
          "labels.csv",
          metric->info().name);
  }
  const std::optional<Task> task = task_of(metrics, data, processes);
  if (!task) return;
  const std::vector<int64_t> first_ids = sample_ids(*first);
  // Interleaved timing needs all models at once. Otherwise only one is in memory at a time.
  const bool holds_all =
      std::ranges::any_of(task->metrics(), [](const auto& metric) { return is_timed(*metric); });
  EvaluationAgent agent(*task, common.progress);
  EvaluationReport report;
  std::vector<Model> models;
  std::vector<nlohmann::json> profiles;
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
      if (!arguments.profile) continue;
      profiles.push_back(profile_of(models[i], data.batch(0).inputs));
      if (!common.json) std::cout << '\n' << profile_table(profiles.back()) << '\n';
    }
    models.clear();
  }
  if (!reports) return;
  if (common.json) {
    nlohmann::json result = report.to_json();
    for (size_t i = 0; i < profiles.size(); ++i) result["models"][i]["profile"] = profiles[i];
    print(result);
  }
  if (!common.json && report.models.size() > 1) std::cout << '\n' << report;
  for (const std::string& path : arguments.reports) report.save(path);
}

}  // namespace torchsmash::cli
