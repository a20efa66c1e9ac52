#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/inputs.h"

namespace torchsmash::cli {
namespace {

struct Kind {
  std::string_view name;
  Statistic statistic;
  std::string_view file;
};

constexpr std::array<Kind, 3> kKinds = {{{"max", Statistic::kMax, "max_values.json"},
                                         {"threshold", Statistic::kThreshold, "thresholds.json"},
                                         {"sparsity", Statistic::kSparsity, "sparsity.json"}}};

const Kind& find_kind(const std::string& name) {
  const auto found = std::ranges::find(kKinds, normalized(name), &Kind::name);
  if (found == kKinds.end()) fail_unknown("statistic", name, names_of(kKinds, &Kind::name));
  return *found;
}

/// As in MNN, the default is one window from the start of the text.
DataModule data_to_collect_on(const CollectArguments& arguments, const Opened& opened,
                              const Common& common) {
  if (std::optional<DataModule> samples =
          read_samples(arguments.data, opened, common, kCalibrationSamples))
    return *std::move(samples);
  DataArguments text = arguments.data;
  text.max_tokens = text.max_tokens.value_or(text.context.value_or(TextOptions().context));
  if (text.path) return read_text(text, *opened.language_model, common);
  return sample_text(text, *opened.language_model,
                     {.length = TextOptions().context, .progress = common.progress});
}

}  // namespace

void run_collect(const CollectArguments& arguments, const Common& common) {
  const Processes processes = join_processes(common);
  const Kind& kind = find_kind(arguments.statistic);
  CollectOptions options{.statistic = kind.statistic,
                         .per_channel = arguments.per_channel,
                         .target_modules = arguments.targets,
                         .processes = processes};
  if (arguments.target_sparsity && kind.statistic != Statistic::kThreshold)
    fail("--target-sparsity is for --stat threshold");
  options.target_sparsity = arguments.target_sparsity.value_or(options.target_sparsity);
  const std::string output = arguments.output.value_or(std::string(kind.file));
  if (processes.rank() == 0)
    check_output(output, Written::kStatistics, arguments.model, files_of(arguments.data), common);

  const Opened opened = open_model(arguments.model, arguments.method, common);
  const DataModule data = data_to_collect_on(arguments, opened, common).for_calibration();
  if (data.size() == 1 && processes.size() > 1 && data.protocol().contains("window"))
    fail("{} processes cannot share one window of text; raise --max-tokens", processes.size());
  const Statistics statistics = collect(opened.model, data, options, common.progress);
  if (processes.rank() > 0) return;
  warn(statistics.warnings);
  statistics.save(output);
  if (common.json) {
    print({{"model", arguments.model},
           {"output", output},
           {"stat", kind.name},
           {"protocol", data.protocol()},
           {"values", nlohmann::json::parse(statistics.to_json_text())}});
  } else {
    std::cout << fmt::format("Wrote {}: {} layers\n", output, statistics.entries.size());
  }
}

}  // namespace torchsmash::cli
