// The options of `distill`, and the report of what it did.
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/passes/distill/training.h"
#include "torchsmash/passes/pass.h"
#include "torchsmash/pipeline/relative_error.h"
#include "torchsmash/pipeline/weight_slot.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

using nlohmann::json;

constexpr int kRank = 16;

void imply_distill(json& options) {
  if (!options.contains("rank")) return;
  options.emplace("train", "adapters");
  if (options["train"] != "adapters" && options["rank"] != kRank)
    fail("rank is for train=adapters");
}

void check_training_data(const Model& /*copy*/, const SmashConfig& config) {
  if (training_set(config.data()).size() < 2)
    fail("distill needs at least two batches, as it holds some out");
}

void recover(const PassContext& context, OptionValues options) {
  const auto& [model, config, pending, progress] = context;
  auto [chosen, has_include] = Targeted(config, options.json, pending.layers);
  std::vector<bool> is_pruned;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const Usage& usage = pending.layers[i].usage;
    if (!has_include && (usage.is_embedding() || usage.head != Head::kNo)) chosen[i] = false;
    is_pruned.push_back(pending.report.weights[i].zeros.has_value());
  }
  const Recovered recovered =
      distill(model, pending, chosen, is_pruned, config.data(), options, progress);
  pending.report.recovery = {recovered.distance, recovered.before, recovered.after,
                             options.json.at("steps").get<int64_t>(), recovered.best_step};
  if (recovered.best_step == 0)
    pending.report.warnings.emplace_back(
        "distill changed nothing, as no step helped on the held-out data; try more data or a lower "
        "learning_rate");
  for (const size_t i : recovered.changed) {
    context.record(i, Distill::kName);
    std::optional<double>& error = pending.report.weights[i].error;
    if (!error) continue;
    const at::Tensor before =
        (pending.values[i].defined() ? pending.values[i] : dense(pending.layers[i].tensor()))
            .to(at::kFloat);
    RelativeError change;
    change.add(pending.packed[i]->dequantize(), before);
    error = change.value();
  }
}

}  // namespace

void Distill::declare(OptionList& list) {
  list.add("train", train,
           "beside norms and biases; auto trains quantization scales, and float weights",
           {.words = {kTrainings.begin(), kTrainings.end()}});
  list.add("steps", steps, 128, "of one batch each", {1});
  list.add("learning_rate", learning_rate, 0.002, "relative to each tensor's size", {0, 1});
  list.add("rank", rank, kRank, "of the LoRA adapters", {1});
  list.add("loss", loss, "kl for logits, or else the squared error",
           {.words = {"auto", "kl", "error"}});
}

Algorithm distill_algorithm() {
  return {.name = Distill::kName,
          .summary =
              "Knowledge distillation: trains the compressed model on the original's outputs, "
              "without labels.",

          .options = options_of<Distill>(),
          .imply = imply_distill,
          .needs = needs_inputs,
          .pass = Pass{.phase = Phase::kRecover, .prepare = check_training_data, .run = recover}};
}

}  // namespace torchsmash
