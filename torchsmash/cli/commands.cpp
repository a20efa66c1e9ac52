#include "torchsmash/cli/commands.h"

#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <iostream>

#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"
#include "torchsmash/hub.h"
#include "torchsmash/hub/repository.h"

#include "torchsmash/io/text.h"
#include "torchsmash/smash/algorithm_table.h"

namespace torchsmash::cli {

namespace fs = std::filesystem;
using nlohmann::json;

void set_threads(int count) { at::set_num_threads(count); }

// Generated text can stop inside a character, and a path can be any bytes.
void print(const json& value) {
  std::cout << value.dump(2, ' ', false, json::error_handler_t::replace) << '\n';
}

void load_library(const std::string& path) {
  // Without a folder, dlopen would search the system's.
  if (::dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
    fail("cannot load the library {}", ::dlerror());
}

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) std::cerr << "warning: " << warning << '\n';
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
    SmashReport part = inspect(file);
    warn(part.warnings);
    std::ranges::move(part.weights, std::back_inserter(report.weights));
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
    if (algorithm.stage != Stage::kRewrite) {
      rows.push_back(
          {"", "include, exclude", "a glob; may repeat", "which weights; see docs/algorithms.md"});
    }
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
