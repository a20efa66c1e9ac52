#include "torchsmash/cli/commands.h"

#include <ATen/Parallel.h>

#include <iostream>

#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"
#include "torchsmash/hub.h"
#include "torchsmash/hub/repository.h"

#include "torchsmash/io/text.h"
#include "torchsmash/smash/algorithm_table.h"

namespace torchsmash::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

TextOptions text_options(const hub::LanguageModel& model, std::optional<int64_t> context,
                         std::optional<int64_t> max_tokens) {
  return {context.value_or(std::min(TextOptions().context, model.network().context_length())),
          max_tokens};
}

std::vector<std::string> metrics_of(const EvalArguments& arguments) {
  std::vector<std::string> metrics = arguments.metrics;
  if (metrics.empty()) {
    metrics = {"perplexity", "latency", "disk_memory"};
    if (arguments.models.size() > 1) metrics.insert(metrics.begin() + 1, "kl_divergence");
  }
  for (std::string& name : metrics) name = find_metric(name).name;
  if (arguments.models.size() == 1 && std::ranges::count(metrics, "kl_divergence") > 0) {
    fail("kl_divergence compares later models with the first, so it needs two or more");
  }
  return metrics;
}

DataModule data_of(const EvalArguments& arguments, const std::vector<std::string>& metrics,
                   const hub::LanguageModel& model, const Common& common) {
  if (arguments.data) {
    return DataModule::from_text_file(*arguments.data, *model.tokenizer(),
                                      text_options(model, arguments.context, arguments.max_tokens));
  }
  const auto needs_data = [](const std::string& name) {
    return find_metric(name).needs != MetricEntry::Needs::kNothing;
  };
  if (std::ranges::none_of(metrics, needs_data)) return {};
  std::cerr << "No --data: scoring text sampled from " << model.name() << '\n';
  hub::SampleOptions options{.progress = common.progress};
  const int64_t tokens = arguments.max_tokens.value_or(options.sequences * options.length);
  options.length = std::min(
      {arguments.context.value_or(options.length), tokens, model.network().context_length()});
  options.sequences = tokens / options.length;  // Whole windows only.
  return hub::sample_text(model, options);
}

}  // namespace

void set_threads(int count) { at::set_num_threads(count); }

// Generated text can stop inside a character, and a path can be any bytes.
void print(const json& value) {
  std::cout << value.dump(2, ' ', false, json::error_handler_t::replace) << '\n';
}

void run_eval(const EvalArguments& arguments, const Common& common) {
  const std::vector<std::string> metrics = metrics_of(arguments);
  // A mistyped path should not wait for the models before it.
  for (const std::string& source : arguments.models) {
    std::error_code absent;
    if (!fs::exists(source, absent)) hub::open_repository(source, {});
  }
  std::optional<EvaluationAgent> agent;
  std::vector<int64_t> first_ids;
  json results = json::array();
  for (const std::string& source : arguments.models) {
    const hub::LanguageModel model =
        hub::load_language_model(source, {.progress = common.progress});
    // All models are given the first one's tokens.
    const std::vector<int64_t> ids = model.tokenizer()->encode("One tokenizer, 12345 ways.\n");
    if (!agent) {
      agent.emplace(Task(metrics, data_of(arguments, metrics, model, common)), common.progress);
      first_ids = ids;
    } else if (ids != first_ids && metrics != std::vector<std::string>{"disk_memory"}) {
      fail("'{}' and '{}' have different tokenizers; evaluate them in separate runs",
           arguments.models.front(), source);
    }
    const Evaluation evaluation = agent->evaluate(model);
    results.push_back(evaluation.to_json());
    if (!common.json) std::cout << evaluation << std::flush;
  }
  if (common.json) print({{"models", results}});
}

void run_inspect(const std::string& model, const Common& common) {
  std::error_code absent;
  const std::vector<fs::path> files =
      fs::is_regular_file(model, absent)
          ? std::vector<fs::path>{model}
          : hub::weight_files(*hub::open_repository(model, common.progress), model);
  SmashReport report;
  int64_t bytes = 0;
  for (const fs::path& file : files) {
    std::ranges::move(inspect(file).weights, std::back_inserter(report.weights));
    bytes += static_cast<int64_t>(fs::file_size(file));
  }
  if (common.json) {
    json result = report.to_json();
    result.update({{"model", model}, {"file_bytes", bytes}});
    print(result);
  } else {
    std::cout << report << "On disk: " << format_bytes(bytes) << '\n';
  }
}

void run_generate(const GenerateArguments& arguments, const Common& common) {
  const hub::LanguageModel model =
      hub::load_language_model(arguments.model, {.progress = common.progress});
  hub::GenerateOptions options{arguments.max_tokens, arguments.temperature, arguments.seed};
  if (!common.json) {
    options.on_text = [prompt = arguments.prompt](std::string_view text) mutable {
      std::cout << std::exchange(prompt, "") << text << std::flush;
    };
  }
  const hub::Generation result = hub::generate(model, arguments.prompt, options);
  if (common.json) {
    print({{"prompt", arguments.prompt},
           {"text", result.text},
           {"tokens", result.tokens},
           {"prompt_tokens", result.prompt_tokens},
           {"prompt_ms", 1000 * result.prompt_seconds},
           {"tokens_per_second", result.tokens_per_second}});
    return;
  }
  std::cout << (result.tokens.empty() ? arguments.prompt : "") << '\n' << std::flush;
  std::cerr << fmt::format("{} tokens, {:.1f} tokens/s\n", result.tokens.size(),
                           result.tokens_per_second);
}

void run_algorithms(const Common& common) {
  json result = {{"algorithms", json::array()}, {"metrics", json::array()}};
  std::string text;
  for (const Algorithm& algorithm : algorithm_table()) {
    json options = json::array();
    std::vector<std::vector<std::string>> rows;
    for (const Option& option : algorithm.options) {
      const json& value = option.default_value;
      options.push_back({{"name", option.name},
                         {"default", value},
                         {"allowed", option.allowed()},
                         {"help", option.help}});
      rows.push_back(
          {"", option.name + '=' + (value.is_string() ? value.get<std::string>() : value.dump()),
           option.allowed(), option.help});
    }
    rows.push_back(
        {"", "include, exclude", "a glob; may repeat", "which weights; see docs/algorithms.md"});
    result["algorithms"].push_back(
        {{"name", algorithm.name}, {"summary", algorithm.summary}, {"options", options}});
    text += fmt::format("{}: {}\n{}\n", algorithm.name, algorithm.summary, format_table(rows));
  }
  std::vector<std::vector<std::string>> rows;
  for (const MetricEntry& metric : metric_table()) {
    result["metrics"].push_back(
        {{"name", metric.name}, {"unit", metric.unit}, {"summary", metric.summary}});
    rows.push_back(
        {"", std::string(metric.name), std::string(metric.unit), std::string(metric.summary)});
  }
  if (common.json) {
    print(result);
  } else {
    std::cout << text << "Metrics:\n" << format_table(rows);
  }
}

}  // namespace torchsmash::cli
