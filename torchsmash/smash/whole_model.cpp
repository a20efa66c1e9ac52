#include "torchsmash/smash/whole_model.h"

#include <map>

#include "torchsmash/algorithms/options.h"
#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"
#include "torchsmash/recovery/distill.h"
#include "torchsmash/smash/assignment.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/smash/relative_error.h"
#include "torchsmash/structured/slim.h"
#include "torchsmash/weights/virtual_weight.h"

namespace torchsmash {
namespace {

using nlohmann::json;

/// Describes what replaces the weight, and adds `algorithm` to those that it went through.
void record(const Model& model, Staged& staged, size_t index, const char* algorithm) {
  WeightReport& weight = staged.report.weights[index];
  weight.algorithm += weight.algorithm.empty() ? algorithm : fmt::format("+{}", algorithm);
  weight.skipped.clear();
  if (const auto& packed = staged.packed[index]) {
    describe(packed->unpack(), weight);
    return describe_device(*packed, staged.layers[index].tensor().scalar_type(), weight);
  }
  const at::Tensor& values = staged.values[index];
  weight.shape = values.sizes().vec();
  describe_tensor(model, values, weight);
}

}  // namespace

void remove_channels(const Model& model, const SmashConfig& config, Staged& blank,
                     const ProgressCallback& progress) {
  const json options = config.get(Structured::kName);
  for (const Layer& layer : blank.layers) check_layer(layer, /*is_compressed=*/false);
  const std::vector<bool> chosen = Targeted(config, options, blank.layers).chosen;
  const Slimmed slimmed =
      slim(model, blank.layers, chosen, config.data().for_calibration(), options, progress);
  blank.values = slimmed.values;
  blank.report.slimming = {slimmed.macs_before, slimmed.macs_after};
  std::map<std::string, std::vector<std::string>> by_obstacle;
  for (size_t i = 0; i < blank.layers.size(); ++i) {
    if (blank.values[i].defined()) {
      record(model, blank, i, Structured::kName);
    } else if (chosen[i] && blank.is_open(i)) {
      blank.report.weights[i].skipped = "structured found no channel of it to remove";
    }
    const std::string& obstacle = slimmed.obstacles[i];
    if (obstacle.empty()) continue;
    if (!blank.values[i].defined()) blank.report.weights[i].skipped = "its channels " + obstacle;
    if (obstacle != kAreOutputs) by_obstacle[obstacle].push_back(blank.layers[i].path());
  }
  std::vector<std::string> warnings = slimmed.warnings;
  for (const auto& [obstacle, paths] : by_obstacle) {
    warnings.push_back(
        fmt::format("structured kept the channels of {}: they {}", first_of(paths), obstacle));
    if (config.strict()) fail("{}, which strict does not allow", warnings.back());
  }
  std::ranges::move(warnings, std::back_inserter(blank.report.warnings));
}

void recover(const Model& model, const SmashConfig& config, Staged& staged,
             const ProgressCallback& progress) {
  const json options = config.get(Distill::kName);
  auto [chosen, has_include] = Targeted(config, options, staged.layers);
  std::vector<bool> is_pruned;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const Usage& usage = staged.layers[i].usage;
    if (!has_include && (usage.is_table() || usage.head != Head::kNo)) chosen[i] = false;
    is_pruned.push_back(staged.report.weights[i].zeros.has_value());
  }
  const Recovered recovered =
      distill(model, staged, chosen, is_pruned, config.data(), options, progress);
  staged.report.recovery = {recovered.distance, recovered.before, recovered.after,
                            options.at("steps").get<int64_t>(), recovered.best_step};
  if (recovered.best_step == 0)
    staged.report.warnings.emplace_back(
        "distill changed nothing, as no step helped on the held-out data; try more data or a lower "
        "learning_rate");
  for (const size_t i : recovered.changed) {
    record(model, staged, i, Distill::kName);
    std::optional<double>& error = staged.report.weights[i].error;
    if (!error) continue;
    const at::Tensor before =
        (staged.values[i].defined() ? staged.values[i] : dense(staged.layers[i].tensor()))
            .to(at::kFloat);
    RelativeError change;
    change.add(staged.packed[i]->dequantize(), before);
    error = change.value();
  }
}

}  // namespace torchsmash
