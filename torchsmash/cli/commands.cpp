#include "torchsmash/cli/commands.h"

#include <ATen/Parallel.h>

#include <iostream>

#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"
#include "torchsmash/hub.h"
#include "torchsmash/hub/repository.h"
#include "torchsmash/io/files.h"
#include "torchsmash/io/text.h"
#include "torchsmash/smash/algorithm_table.h"

namespace torchsmash::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Generated text can stop inside a character, and a path can be any bytes.
void print(const json& value) {
  std::cout << value.dump(2, ' ', false, json::error_handler_t::replace) << '\n';
}

SmashConfig config_of(const SmashArguments& arguments) {
  SmashConfig config = arguments.config ? SmashConfig::from_file(*arguments.config) : SmashConfig();
  for (const std::string& algorithm : arguments.algorithms) config.add(algorithm);
  TargetModules targets = config.target_modules();
  std::ranges::copy(arguments.include, std::back_inserter(targets.include));
  std::ranges::copy(arguments.exclude, std::back_inserter(targets.exclude));
  config.set_target_modules(std::move(targets));
  if (arguments.strict) config.set_strict(true);
  return config;
}

/// Finds out before the long work whether its result could be saved, and would replace no input.
void check_output(const SmashArguments& arguments) {
  if (arguments.output.empty()) fail("name the output file with -o, or pass --dry-run");
  std::vector<fs::path> inputs = {arguments.model, arguments.config.value_or(""),
                                  arguments.data.value_or("")};
  std::error_code absent;
  const bool is_folder = fs::is_directory(arguments.model, absent);
  if (is_folder) {
    const auto files = hub::open_repository(arguments.model, {});
    std::ranges::copy(hub::weight_files(*files, arguments.model), std::back_inserter(inputs));
    // Even where it does not exist yet, this file would hide the shards.
    inputs.push_back(fs::path(arguments.model) / "model.safetensors");
  }
  const fs::path folder =
      is_folder ? fs::path(arguments.model) : fs::path(arguments.model).parent_path();
  for (const char* name : {"config.json", "generation_config.json", "tokenizer.json",
                           "model.safetensors.index.json"}) {
    inputs.push_back(folder / name);
  }
  const auto resolved = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path, absent), absent);
  };
  for (const fs::path& input : inputs) {
    if (!input.empty() && resolved(input) == resolved(arguments.output)) {
      fail("'{}' is an input, and the output would replace it; choose another", arguments.output);
    }
  }
  const OutputFile trial(arguments.output);
}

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

void run_smash(const SmashArguments& arguments, const Common& common) {
  SmashConfig config = config_of(arguments);
  if (!arguments.dry_run) check_output(arguments);
  const hub::LanguageModel model = hub::load_language_model(
      arguments.model, {.dtype = std::nullopt, .progress = common.progress});
  if (arguments.data) {
    config.add_tokenizer(model.tokenizer());
    // The data only shows how weights are used, for which a few tokens do.
    constexpr int64_t kProbeTokens = 16;
    config.add_data(*arguments.data, text_options(model, {}, kProbeTokens));
  }
  json result = {{"model", arguments.model}, {"original_file_bytes", model.disk_bytes()}};
  SmashReport report;
  std::string ending = "Dry run: nothing was written";
  if (arguments.dry_run) {
    report = preview(model, config, common.progress);
  } else {
    const int64_t original_bytes = model.disk_bytes();
    const SmashedModel smashed = smash(model, config, common.progress);
    smashed.save(arguments.output);
    report = smashed.report();
    const auto bytes = static_cast<int64_t>(fs::file_size(arguments.output));
    result.update({{"output", arguments.output},
                   {"file_bytes", bytes},
                   {"config", smashed.config().to_json()}});
    ending = fmt::format("Wrote {}: {}, from {}", arguments.output, format_bytes(bytes),
                         format_bytes(original_bytes));
  }
  if (common.json) {
    result.update(report.to_json());
    print(result);
  } else {
    std::cout << report << ending << '\n';
  }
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
