#include <iostream>

#include "torchsmash/cli/commands.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"
#include "torchsmash/hub.h"
#include "torchsmash/hub/repository.h"
#include "torchsmash/io/torch_archive.h"

namespace torchsmash::cli {
namespace {

using nlohmann::json;

struct Opened {
  Model model;
  std::optional<hub::LanguageModel> language_model;

  /// Equal for models that can be given the same tokens.
  std::vector<int64_t> sample_ids() const {
    return language_model ? language_model->tokenizer()->encode("One tokenizer, 12345 ways.\n")
                          : std::vector<int64_t>();
  }
};

Opened open(const std::string& source, const EvalArguments& arguments, const Common& common) {
  if (is_torchscript(source)) return {Model::from_torchscript(source, arguments.method)};
  if (!arguments.method.empty()) fail("--method is for TorchScript, which '{}' is not", source);
  const hub::LanguageModel model = hub::load_language_model(source, {.progress = common.progress});
  return {model, model};
}

/// A safetensors header is JSON after its length, whose last bytes are zero. Text has no two such.
bool is_tensor_file(const std::string& path) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return false;
  const InputFile file(path);
  std::string start(std::min<int64_t>(file.size(), 9), ' ');
  file.read(0, std::as_writable_bytes(std::span(start)));
  return start.ends_with(std::string_view("\0\0{", 3));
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

DataModule text_of(const EvalArguments& arguments, const hub::LanguageModel& model,
                   const Common& common) {
  const int64_t longest = model.network().context_length();
  if (arguments.data) {
    return DataModule::from_text_file(
        *arguments.data, *model.tokenizer(),
        {arguments.context.value_or(std::min(TextOptions().context, longest)),
         arguments.max_tokens});
  }
  std::cerr << "No --data: scoring text sampled from " << model.name() << '\n';
  hub::SampleOptions options{.progress = common.progress};
  const int64_t tokens = arguments.max_tokens.value_or(options.sequences * options.length);
  options.length = std::min({arguments.context.value_or(options.length), tokens, longest});
  options.sequences = tokens / options.length;  // Whole windows only.
  return hub::sample_text(model, options);
}

Task task_of(const EvalArguments& arguments, const std::vector<std::string>& metrics,
             const Opened& first, const Common& common) {
  const auto needs_data = [](const std::string& name) {
    return find_metric(name).needs != MetricEntry::Needs::kNothing;
  };
  if (!metrics.empty() && !arguments.data && std::ranges::none_of(metrics, needs_data))
    return Task(metrics);
  DataModule data;
  if (arguments.data && (is_tensor_file(*arguments.data) || !first.language_model)) {
    if (arguments.context || arguments.max_tokens)
      fail("--context and --max-tokens are for text, not for a file of tensors");
    data = DataModule::from_safetensors(*arguments.data, first.model.input_names(),
                                        arguments.batch_size);
  } else if (first.language_model) {
    data = text_of(arguments, *first.language_model, common);
  } else {
    fail(
        "TorchScript needs --data, a safetensors file of inputs; examples/export_torchscript.py "
        "makes one");
  }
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
    Opened opened = open(source, arguments, common);
    opened.model.select_output(arguments.output);
    warn(opened.model.warnings());
    const std::vector<int64_t> ids = opened.sample_ids();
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
