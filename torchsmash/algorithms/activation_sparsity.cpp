#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/calibration/threshold_search.h"

namespace torchsmash {
namespace {

void imply_activation_sparsity(nlohmann::json& options) {
  if (!options.value("thresholds", "").empty() && options.contains("sparsity"))
    fail("the thresholds settle the sparsity; pass it to collect instead");
}

Needs activation_sparsity_needs(const ActivationSparsity& options) {
  return options.thresholds.empty() ? Needs::kInputs : Needs::kNothing;
}

void apply_activation_sparsity(WeightWork& work, const ActivationSparsity& options) {
  if (!options.thresholds.empty()) {
    if (!work.collected.defined()) append(work.remark, "the file has no threshold for it");
    work.transform.thresholds = work.collected;
  } else if (const LayerInputs* inputs = work.varied_inputs("it has no threshold")) {
    work.transform.thresholds = threshold_of(*inputs, *options.sparsity);
  }
  if (work.inputs) work.inputs = work.inputs->through(work.transform);
}

}  // namespace

void ActivationSparsity::declare(OptionList& list) {
  list.add("sparsity", sparsity, 0.5, "the share of activations to zero", {0, 1});
  list.add("thresholds", thresholds, "a file from collect, in place of data");
}

Algorithm activation_sparsity_algorithm() {
  return {.name = ActivationSparsity::kName,
          .summary = "Zeroes a layer's small input activations at run time.",
          .stage = Stage::kThreshold,
          .options = options_of<ActivationSparsity>(),
          .imply = imply_activation_sparsity,
          .needs = activation_sparsity_needs,
          .file_option = "thresholds",
          .takes_inner_layers_only = true,
          .apply = apply_activation_sparsity};
}

}  // namespace torchsmash
