// What people type or edit.
#include <ranges>

#include "tests/fuzz/harness.h"
#include "torchsmash/base/text.h"
#include "torchsmash/calibration/statistics_file.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/config/config.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/hub/data/labels.h"
#include "torchsmash/hub/download/model_id.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/passes/mixed_precision/request.h"

namespace torchsmash::fuzz {
namespace {

void text_file(const std::string& bytes) {
  const std::string text = read_text_file(file_with(bytes));
  require(valid_utf8(text) == text, "the text is not UTF-8");
}

void label_file(const std::string& bytes) {
  const hub::Labels labels = *hub::read_label_file(
      file_with(bytes, "labels/labels.csv").parent_path(), {"a.png", "b/c.png"});
  const hub::ClassNumbers numbers({labels});
  for (const std::string& text : labels.texts) numbers[text];
}

void check_config(const SmashConfig& config) {
  SmashConfig again;
  require(accepts([&] { again = SmashConfig::from_json(config.to_json()); }) && again == config,
          "the config does not read back");
  if (!config.contains(MixedPrecision::kName)) return;
  const nlohmann::json options = config.get(MixedPrecision::kName);
  Request(options).has_budget();
}

void config_file(const std::string& bytes) {
  check_config(SmashConfig::from_file(file_with(bytes)));
}

void option_list(const std::string& text) { check_config(SmashConfig().add(text)); }

void metric_request(const std::string& text) {
  // The other families open files or meters.
  static const std::vector<MetricEntries> families = {
      class_metrics(), divergence_metrics(), signal_metrics(), image_metrics(), speed_metrics()};
  for (const std::string& request : expand_request(text)) {
    const std::string name = normalized(request.substr(0, request.find(':')));
    for (const MetricEntry& entry : families | std::views::join) {
      if (entry.info.name == name) make_metric(request);
    }
  }
}

void glob_match(const std::string& text) {
  const auto [pattern, path] = split_line(text);
  matches_glob(pattern, path);
}

void plan_file(const std::string& bytes) {
  const Plan plan = Plan::from_file(file_with(bytes));
  require(accepts([&] { Plan::from_json(plan.to_json()); }), "the plan does not read back");
}

void candidates(const std::string& text) {
  for (const std::string& item : items_of(text)) {
    nlohmann::json keys = sparsity_keys(item);
    keys["bits"] = 4;
    parse_choice(keys);
  }
}

void statistics_file(const std::string& bytes) {
  const torch::nn::Module owner;
  const auto layer = [&](const char* name) {
    return Layer{{.names = {name}, .holders = {at::Tensor()}, .owner = &owner}, {}};
  };
  read_statistics(file_with(bytes), {layer("a.fc.weight"), layer("b.fc.weight")});
}

void model_id(const std::string& text) {
  const std::optional<hub::ModelId> id = hub::parse_model_id(text);
  if (!id) return;
  const auto path = std::filesystem::path("cache") / id->repository / id->revision;
  require(*path.begin() == "cache" && path.lexically_normal() == path, "the id leaves its folder");
}

}  // namespace
}  // namespace torchsmash::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace torchsmash::fuzz;
  return run(data, size,
             {text_file, label_file, config_file, option_list, metric_request, glob_match,
              plan_file, candidates, statistics_file, model_id});
}
