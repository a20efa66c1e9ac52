#include "torchsmash/smash/smash.h"

#include <algorithm>
#include <map>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/calibration/free_memory.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/working_copy.h"
#include "torchsmash/passes/mixed_precision/costs.h"
#include "torchsmash/passes/mixed_precision/request.h"
#include "torchsmash/passes/pass.h"
#include "torchsmash/passes/self_check/back_off.h"
#include "torchsmash/passes/self_check/int8_skips.h"
#include "torchsmash/pipeline/compress_weights.h"
#include "torchsmash/pipeline/journal.h"
#include "torchsmash/pipeline/safeguards.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

Model rewritten(Model copy, const Recipe& recipe) {
  for (const PassStep& step : recipe.passes) {
    if (step.pass().phase != Phase::kRewrite) continue;
    try {
      copy = step.pass().rewrite(copy, step.options);
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      fail("{} cannot rewrite the model: {}", step.algorithm->name, cause_of(error));
    }
  }
  return copy;
}

WorkingCopy working_copy_of(const Model& model, const Recipe& recipe) {
  const auto step = std::ranges::find(recipe.passes, Phase::kRewrite,
                                      [](const PassStep& one) { return one.pass().phase; });
  if (step == recipe.passes.end()) return WorkingCopy(model);
  if (const std::string& advice = step->pass().without_graph; !model.backend().has_graph())
    fail("{} rewrites a graph, and a module tree has none{}{}", step->algorithm->name,
         advice.empty() ? "" : "; ", advice);
  const at::NoGradGuard no_grad;
  return WorkingCopy(model, [&](const Model& copy) { return rewritten(copy, recipe); });
}

/// Refuses what cannot run, ahead of the long work.
void prepare(const Model& copy, const Recipe& recipe) {
  const SmashConfig& config = recipe.config;
  if (const SmashConfig::Step* step = calibrated_step(config);
      step != nullptr && config.data().for_calibration().empty())
    fail("{} needs calibration data; give it with add_data, or with --data", step->algorithm);
  for (const PassStep& step : recipe.passes) {
    const Pass& pass = step.pass();
    if (pass.run != nullptr && config.processes().size() > 1) {
      if (pass.phase != Phase::kPlan) fail("{} runs in one process only", step.algorithm->name);
      fail("the search of {} runs in one process only; several can replay its plan",
           step.algorithm->name);
    }
    if (pass.prepare != nullptr) pass.prepare(copy, config);
  }
}

PendingModel run_recipe(const Model& model, PendingModel pending, const Recipe& recipe,
                        const ProgressCallback& progress) {
  const SmashConfig& config = recipe.config;
  const auto run_phase = [&](Phase phase) {
    for (const PassStep& step : recipe.passes) {
      if (step.pass().phase == phase)
        step.pass().run({model, config, pending, progress}, step.options);
    }
  };
  run_phase(Phase::kResize);
  {
    const ScopedWeights resized(pending);
    run_phase(Phase::kPlan);
    if (!has_phase(config, Phase::kPlan))
      pending = compress_weights(model, std::move(pending), config, config.data().for_calibration(),
                                 Purpose::kResult, progress);
  }
  run_phase(Phase::kRecover);
  return pending;
}

DataKind kind_of(const DataModule& data) {
  const auto varies = [](const at::Tensor& input) {
    if (!input.defined() || input.numel() == 0) return false;
    if (input.layout() != at::kStrided || input.is_nested()) return true;  // These lack `ne`.
    return input.ne(input.flatten()[0]).any().item<bool>();
  };
  for (int64_t i = 0; i < data.size(); ++i) {
    if (std::ranges::any_of(data.batch(i).inputs, varies)) return DataKind::kVaried;
  }
  return data.empty() ? DataKind::kNone : DataKind::kConstant;
}

PendingModel compress_and_check(const Model& original, const Model& copy, Recipe recipe,
                                const ProgressCallback& progress) {
  const at::NoGradGuard no_grad;
  prepare(copy, recipe);
  const DataModule data = recipe.config.data().for_calibration();
  PendingModel blank(copy, find_layers(copy, data));
  blank.report.warnings = original.warnings();
  blank.report.plan = recipe.config.plan();
  if (recipe.is_default) add_safeguards(blank.layers, weights_of(blank), kind_of(data));

  CheckData held_out = take_check_data(copy, recipe);
  if (held_out.batches.empty()) return run_recipe(copy, std::move(blank), recipe, progress);
  const OutputCheck check(
      has_phase(recipe.config, Phase::kRewrite) ? WorkingCopy(original).model() : copy,
      blank.layers, std::move(held_out));
  PendingModel pending = recipe.is_default ? compress_within_bound(copy, std::move(blank),
                                                                   recipe.config, check, progress)
                                           : run_recipe(copy, std::move(blank), recipe, progress);
  if (!recipe.is_default) pending.report.quality = check.measure(copy, pending);
  try_int8_skips(copy, pending, check, Collectives(recipe.config.processes()));
  if (const QualityCheck& quality = *pending.report.quality; !quality.is_within_bound()) {
    pending.report.warnings.push_back(
        fmt::format("the loss is beyond the bound that the default keeps: {}", loss_text(quality)));
  }
  return pending;
}

Utilization utilization_of(const Model& model, const PendingModel& pending,
                           const DataModule& data) {
  if (data.empty() && model.example_inputs().empty())
    fail("utilization needs data, or the model's example inputs");
  Replacements resized(pending.layers);
  resized.values = pending.values;
  const ScopedWeights scoped_weights(resized);
  const CallTrace trace = trace_call(model, pending.layers,
                                     data.empty() ? model.example_inputs() : data.batch(0).inputs);
  return problem_of(pending, trace).utilization(Choice(pending.layers.size()));
}

}  // namespace

Utilization utilization(const Model& model, const DataModule& data) {
  const at::NoGradGuard no_grad;
  const WorkingCopy working(model);
  return utilization_of(working.model(),
                        PendingModel(working.model(), find_layers(working.model(), data)), data);
}

Utilization utilization(const Model& model, const SmashConfig& config,
                        const ProgressCallback& progress) {
  const Recipe recipe(config);
  const WorkingCopy working = working_copy_of(model, recipe);
  return utilization_of(
      working.model(), compress_and_check(model, working.model(), recipe, progress), config.data());
}

SmashReport preview(const Model& model, const SmashConfig& config,
                    const ProgressCallback& progress) {
  const Recipe recipe(config);
  return compress_and_check(model, working_copy_of(model, recipe).model(), recipe, progress).report;
}

SmashedModel smash(const Model& model, const SmashConfig& config,
                   const ProgressCallback& progress) {
  const Recipe recipe(config);
  const CountedCall counted("smash", {{kConfigAttachment, recipe.config.to_json().dump()}});
  const WorkingCopy working = working_copy_of(model, recipe);
  PendingModel pending = compress_and_check(model, working.model(), recipe, progress);
  if (!config.data().empty()) release_idle_arenas();
  SmashedModel smashed(model, recipe.config, std::move(pending.report));
  pending.commit();
  working.commit();
  return smashed;
}

SmashedModel::SmashedModel(const Model& model, SmashConfig config, SmashReport report)
    : Model(model), config_(std::move(config)), report_(std::move(report)) {
  finish_model(*this, config_, report_);
}

SmashReport SmashedModel::report() const {
  SmashReport report = report_;
  std::map<std::string, const PackedWeight::Calls*> calls;
  for (const ModuleTensor& entry : tensors_of(*this)) {
    if (is_packed(entry.tensor()))
      calls[entry.name()] = &source_of(entry.tensor())->packed->calls();
  }
  for (WeightReport& weight : report.weights) {
    const auto found = calls.find(weight.name);
    if (found == calls.end()) continue;
    weight.fused_calls = found->second->fused;
    weight.dense_fallbacks = found->second->dense;
  }
  return report;
}

void SmashedModel::save(const std::filesystem::path& path, Flavor flavor) const {
  if (config_.contains(MixedPrecision::kName)) {
    const double most = Request(config_.get(MixedPrecision::kName)).file_bytes;
    const int64_t bytes = std::isinf(most) ? 0 : backend().file_bytes(attachments(), flavor);
    if (static_cast<double>(bytes) > most)
      fail_budget(
          "the file would have {} bytes, over max_size, which was met for another flavor or other "
          "attachments",
          bytes);
  }
  backend().save(path, attachments(), flavor, /*is_export=*/false);
  remove_journals(config_.resume_folder());
}

}  // namespace torchsmash
