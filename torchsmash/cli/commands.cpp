#include "torchsmash/cli/commands.h"

#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/evaluation/result_text.h"
#include "torchsmash/hub.h"
#include "torchsmash/hub/download/repository.h"

namespace torchsmash::cli {

namespace fs = std::filesystem;
using nlohmann::json;

namespace {

using Rows = std::vector<std::vector<std::string>>;

/// Returns the options as JSON, and adds a row for each to `rows`.
json list_options(const std::vector<Option>& options, Rows& rows) {
  json list = json::array();
  for (const Option& option : options) {
    const json& value = option.default_value;
    list.push_back({{"name", option.name},
                    {"default", value},
                    {"allowed", option.allowed()},
                    {"help", option.help}});
    rows.push_back({"", option.name + '=' + as_typed(value), option.allowed(), option.help});
  }
  return list;
}

}  // namespace

void set_threads(int count) { at::set_num_threads(count); }

void print(const json& value) { std::cout << json_text(value, 2) << '\n'; }

void load_library(const std::string& path) {
  // Without a folder, dlopen would search the system's.
  if (::dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
    fail("cannot load the library {}", ::dlerror());
}

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) std::cerr << "warning: " << warning << '\n';
}

void run_inspect(const std::string& model, const Common& common) {
  const std::vector<fs::path> files =
      hub::is_file(model) ? std::vector<fs::path>{model}
                          : hub::weight_files(*hub::open_repository(model, common.progress), model);
  SmashReport report;
  int64_t bytes = 0;
  for (const fs::path& file : files) {
    SmashReport part = inspect(file);
    warn(part.warnings);
    report.fused_ops = part.fused_ops;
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

void run_algorithms(const Common& common) {
  json result = {{"algorithms", json::array()}, {"metrics", json::array()}};
  std::string text;
  for (const Algorithm* algorithm : algorithm_table()) {
    Rows rows;
    const json options = list_options(algorithm->options, rows);
    if (algorithm->takes_target_modules) {
      rows.push_back(
          {"", "include, exclude", "a glob; may repeat", "which weights; see docs/algorithms.md"});
    }
    result["algorithms"].push_back(
        {{"name", algorithm->name}, {"summary", algorithm->summary}, {"options", options}});
    text += fmt::format("{}: {}\n{}\n", algorithm->name, algorithm->summary, format_table(rows));
  }
  text += "Metrics, which also take name and, if they score outputs, call_type:\n\n";
  for (const MetricEntry& metric : metric_table()) {
    Rows rows;
    result["metrics"].push_back({{"name", metric.info.name},
                                 {"unit", metric.info.unit},
                                 {"higher_is_better", metric.info.higher_is_better},
                                 {"summary", metric.summary},
                                 {"options", list_options(metric.options, rows)}});
    text += fmt::format("{} ({}): {}\n{}", metric.info.name, metric.info.unit, metric.summary,
                        format_table(rows));
  }
  for (const NamedRequest& request : named_requests()) {
    result["requests"][request.name] = request.metrics;
    text += fmt::format("{}: {}\n", request.name, fmt::join(request.metrics, " + "));
  }
  if (common.json) {
    print(result);
  } else {
    std::cout << text;
  }
}

}  // namespace torchsmash::cli
