#include "torchsmash/smash/smash.h"

#include <algorithm>

#include "torchsmash/fail.h"
#include "torchsmash/mixed_precision/request.h"
#include "torchsmash/model/draft.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/recovery/distill.h"
#include "torchsmash/runtime/counted_call.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/script_file.h"
#include "torchsmash/runtime/serialization.h"
#include "torchsmash/script/depthwise.h"
#include "torchsmash/smash/algorithm_table.h"
#include "torchsmash/smash/costs.h"
#include "torchsmash/smash/journal.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/smash/recipe.h"
#include "torchsmash/smash/repair.h"
#include "torchsmash/smash/safeguards.h"
#include "torchsmash/smash/search.h"
#include "torchsmash/smash/stage.h"
#include "torchsmash/smash/whole_model.h"
#include "torchsmash/weights/virtual_weight.h"

namespace torchsmash {
namespace {

bool wants_cuda_graphs(const SmashConfig& config) {
  return config.contains(Compile::kName) && config.get(Compile::kName).at("cuda_graph") == true;
}

Draft draft_of(const Model& model, const SmashConfig& config) {
  if (wants_cuda_graphs(config) && !device_of(model).is_cuda())
    fail("compile:cuda_graph=true needs the model on a GPU, and it is on {}",
         device_of(model).str());
  const SmashConfig::Step* step = rewriting_step(config);
  if (step == nullptr) return Draft(model);
  if (!model.is_script()) {
    fail("{} rewrites TorchScript's graphs, and a module tree has none{}", step->algorithm,
         step->algorithm == StepCaching::kName ? "; wrap its blocks in a torchsmash::StepCache"
                                               : "");
  }
  const at::NoGradGuard no_grad;
  return Draft(model, [&](jit::Module copy) {
    for (const Algorithm& algorithm : algorithm_table()) {
      const auto given =
          std::ranges::find(config.steps(), algorithm.name, &SmashConfig::Step::algorithm);
      if (algorithm.rewrite == nullptr || given == config.steps().end()) continue;
      try {
        copy = algorithm.rewrite(copy, model.method(), complete_options(algorithm, given->options));
      } catch (const Error&) {
        throw;
      } catch (const std::exception& error) {
        fail("{} cannot rewrite the model: {}", algorithm.name, cause_of(error));
      }
    }
    return copy;
  });
}

/// A model with the attachments that `smash` would give it.
class Outline : public Model {
 public:
  Outline(const Model& model, const Attachments& added) : Model(model) {
    for (const auto& [name, text] : added) attach(name, text);
  }

  /// Of the file that `contents`, which is this model or its draft, would be saved in.
  int64_t file_bytes(const Model& contents, Flavor flavor) const {
    return is_script() ? torchscript_bytes(contents.script(), extra_files(), flavor)
                       : module_file_bytes(contents.module(), attachments());
  }
};

Staged compress_weights(const Model& original, const Model& model, Staged blank,
                        const SmashConfig& config, const ProgressCallback& progress) {
  if (config.plan() || !config.contains(MixedPrecision::kName))
    return stage(model, std::move(blank), config, config.data().for_calibration(), Purpose::kResult,
                 progress);
  const Flavor flavor =
      config["mixed_precision.flavor"] == "runtime" ? Flavor::kRuntime : Flavor::kPortable;
  const auto file_bytes = [&](const Staged& staged) {
    const Rehearsal rehearsal(staged);
    return Outline(original, attachments_of(config, staged.report)).file_bytes(model, flavor);
  };
  return search_plan({model, blank, config, file_bytes, progress});
}

void check_can_be_split(const SmashConfig& config) {
  for (const char* name : {Structured::kName, Distill::kName}) {
    if (config.contains(name)) fail("{} runs in one process only", name);
  }
  if (config.contains(MixedPrecision::kName) && !config.plan())
    fail("the search of mixed_precision runs in one process only; several can replay its plan");
}

Staged run_algorithms(const Model& original, const Model& model, Staged blank,
                      const SmashConfig& config, const ProgressCallback& progress) {
  if (config.contains(Structured::kName)) remove_channels(model, config, blank, progress);
  Staged staged = [&] {
    const Rehearsal slimmed(blank);
    return compress_weights(original, model, std::move(blank), config, progress);
  }();
  if (config.contains(Distill::kName)) recover(model, config, staged, progress);
  return staged;
}

/// `config` has the default recipe in it if `is_default`.
Staged compress(const Model& original, const Draft& draft, SmashConfig config, bool is_default,
                const ProgressCallback& progress) {
  const DataModule data = config.data().for_calibration();
  if (const SmashConfig::Step* step = calibrated_step(config); step != nullptr && data.empty())
    fail("{} needs calibration data; give it with add_data, or with --data", step->algorithm);
  if (config.processes().size() > 1) check_can_be_split(config);
  if (config.contains(Distill::kName)) check_training_data(config.data());
  const at::NoGradGuard no_grad;
  const Model& model = draft.model();
  if (model.is_script() && config.contains(Structured::kName))
    free_depthwise_widths(model.script());
  Staged blank(model, find_layers(model, data));
  blank.report.warnings = original.warnings();
  blank.report.plan = config.plan();
  if (is_default) {
    if (!model.is_script()) mark_first_layer(blank.layers);
    add_safeguards(blank.layers, weights_of(blank), /*calibrates=*/!data.empty());
  }
  CheckData held_out = take_check_data(model, config, is_default);
  if (held_out.batches.empty())
    return run_algorithms(original, model, std::move(blank), config, progress);
  const OutputCheck check(rewriting_step(config) == nullptr ? model : Draft(original).model(),
                          blank.layers, std::move(held_out));
  if (is_default) return stage_within_bound(model, std::move(blank), config, check, progress);
  Staged staged = run_algorithms(original, model, std::move(blank), config, progress);
  const QualityCheck& quality = staged.report.quality.emplace(check.measure(model, staged));
  if (!quality.is_within_bound()) {
    staged.report.warnings.push_back(
        fmt::format("the loss is beyond the bound that the default keeps: {}", loss_text(quality)));
  }
  return staged;
}

Utilization utilization_of(const Model& model, const Staged& staged, const DataModule& data) {
  if (data.empty() && model.example_inputs().empty())
    fail("utilization needs data, or the model's example inputs");
  Replacements resized(staged.layers);
  resized.values = staged.values;
  const Rehearsal rehearsal(resized);
  const CallTrace trace = trace_call(model, staged.layers,
                                     data.empty() ? model.example_inputs() : data.batch(0).inputs);
  return problem_of(staged, trace).utilization(Choice(staged.layers.size()));
}

}  // namespace

Utilization utilization(const Model& model, const DataModule& data) {
  const at::NoGradGuard no_grad;
  const Draft draft(model);
  return utilization_of(draft.model(), Staged(draft.model(), find_layers(draft.model(), data)),
                        data);
}

Utilization utilization(const Model& model, const SmashConfig& config,
                        const ProgressCallback& progress) {
  const SmashConfig effective = with_default_algorithm(config);
  const Draft draft = draft_of(model, effective);
  return utilization_of(draft.model(),
                        compress(model, draft, effective, config.steps().empty(), progress),
                        effective.data());
}

SmashReport preview(const Model& model, const SmashConfig& config,
                    const ProgressCallback& progress) {
  return compress(model, draft_of(model, config), with_default_algorithm(config),
                  config.steps().empty(), progress)
      .report;
}

SmashedModel smash(const Model& model, const SmashConfig& config,
                   const ProgressCallback& progress) {
  SmashConfig effective = with_default_algorithm(config);
  const CountedCall counted("smash", {{kConfigAttachment, effective.to_json().dump()}});
  const Draft draft = draft_of(model, effective);
  Staged staged = compress(model, draft, effective, config.steps().empty(), progress);
  SmashedModel smashed(model, std::move(effective), std::move(staged.report));
  staged.commit();
  draft.commit();
  return smashed;
}

SmashedModel::SmashedModel(const Model& model, SmashConfig config, SmashReport report)
    : Model(model), config_(std::move(config)), report_(std::move(report)) {
  use_cuda_graphs(wants_cuda_graphs(config_));
  for (auto& [name, text] : attachments_of(config_, report_)) attach(name, std::move(text));
  if (config_.contains(Batching::kName)) use_batcher(BatcherOptions::saved_in(attachments()));
}

SmashReport SmashedModel::report() const {
  SmashReport report = report_;
  for (const ModuleTensor& entry : tensors_of(*this)) {
    const auto weight = std::ranges::find(report.weights, entry.name(), &WeightReport::name);
    if (weight == report.weights.end() || !is_packed(entry.tensor())) continue;
    const PackedWeight::Calls& calls = source_of(entry.tensor())->packed->calls();
    weight->fused_calls = calls.fused;
    weight->dense_fallbacks = calls.dense;
  }
  return report;
}

void SmashedModel::save(const std::filesystem::path& path, Flavor flavor) const {
  if (config_.contains(MixedPrecision::kName)) {
    const double most = Request(config_.get(MixedPrecision::kName)).file_bytes;
    const int64_t bytes = std::isinf(most) ? 0 : Outline(*this, {}).file_bytes(*this, flavor);
    if (static_cast<double>(bytes) > most)
      fail_budget(
          "the file would have {} bytes, over max_size, which was met for another flavor or other "
          "attachments",
          bytes);
  }
  if (is_script()) {
    save_torchscript(script(), path, flavor, extra_files());
  } else {
    if (flavor != Flavor::kPortable) fail("only TorchScript has a runtime flavor");
    torchsmash::save(module(), path, attachments());
  }
  remove_journals(config_.resume_folder());
}

}  // namespace torchsmash
