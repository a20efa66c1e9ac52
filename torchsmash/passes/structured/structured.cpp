// The options of `structured`, and the report of what it did.
#include <map>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/passes/pass.h"
#include "torchsmash/passes/structured/coupling.h"
#include "torchsmash/passes/structured/prune_channels.h"
#include "torchsmash/pipeline/weight_slot.h"

namespace torchsmash {
namespace {

using nlohmann::json;

void imply_structured(json& options) {
  const bool has_macs = options.value("macs", 0.0) > 0;
  if (has_macs && options.value("sparsity", 0.0) > 0) fail("give sparsity or macs, not both");
  if (has_macs) options["sparsity"] = 0.0;
  if (!has_macs && options.value("sparsity", 0.5) == 0) fail("sparsity must be above 0");
  if (options.value("sparsity", 0.0) == 1 || options.value("macs", 0.0) == 1)
    fail("a share of 1 would leave nothing");
}

Needs structured_needs(const Structured& options) {
  return options.importance == Structured::Importance::kTaylor ? Needs::kInputs : Needs::kNothing;
}

void allow_resizing(const Model& copy, const SmashConfig& /*config*/) {
  copy.backend().allow_resizing();
}

void remove_channels(const PassContext& context, OptionValues options) {
  const auto& [model, config, pending, progress] = context;
  for (const Layer& layer : pending.layers) check_layer(layer, /*is_compressed=*/false);
  const std::vector<bool> chosen = Targeted(config, options.json, pending.layers).chosen;
  const PrunedChannels pruned = prune_channels(model, pending.layers, chosen,
                                               config.data().for_calibration(), options, progress);
  pending.values = pruned.values;
  pending.report.slimming = {pruned.macs_before, pruned.macs_after};
  std::map<std::string, std::vector<std::string>> by_obstacle;
  for (size_t i = 0; i < pending.layers.size(); ++i) {
    if (pending.values[i].defined()) {
      context.record(i, Structured::kName);
    } else if (chosen[i] && pending.is_open(i)) {
      pending.report.weights[i].skipped = "structured found no channel of it to remove";
    }
    const std::string& obstacle = pruned.obstacles[i];
    if (obstacle.empty()) continue;
    if (!pending.values[i].defined())
      pending.report.weights[i].skipped = "its channels " + obstacle;
    if (obstacle != kAreOutputs) by_obstacle[obstacle].push_back(pending.layers[i].path());
  }
  std::vector<std::string> warnings = pruned.warnings;
  for (const auto& [obstacle, paths] : by_obstacle) {
    warnings.push_back(
        fmt::format("structured kept the channels of {}: they {}", first_of(paths), obstacle));
    if (config.strict()) fail("{}, which strict does not allow", warnings.back());
  }
  std::ranges::move(warnings, std::back_inserter(pending.report.warnings));
}

}  // namespace

void Structured::declare(OptionList& list) {
  list.add("sparsity", sparsity, 0.25, "the share of each layer's channels to remove", {0, 1});
  list.add("macs", macs, 0.0, "instead, the share of the model's MACs", {0, 1});
  list.add("importance", importance, "taylor needs data", {.words = {"magnitude", "taylor"}});
  list.add("repair", repair, "with data, refits the next layers to the channels that stay");
  list.add("multiple", multiple, 0,
           "of the channels that stay; 0 takes up to 32, by the layer's width");
}

Algorithm structured_algorithm() {
  return {
      .name = Structured::kName,
      .summary =
          "Structured pruning: removes whole channels and neurons, which needs no special kernel.",

      .options = options_of<Structured>(),
      .imply = imply_structured,
      .needs = structured_needs,
      .pass = Pass{.phase = Phase::kResize, .prepare = allow_resizing, .run = remove_channels}};
}

}  // namespace torchsmash
