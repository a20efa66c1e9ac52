#include "torchsmash/smash/smash.h"

#include <algorithm>

#include "torchsmash/fail.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/runtime/serialization.h"
#include "torchsmash/smash/algorithm_table.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/weights/matrix.h"
#include "torchsmash/weights/tensor_internals.h"
#include "torchsmash/weights/virtual_weight.h"

namespace torchsmash {
namespace {

/// An algorithm with all its options, and the layers that it takes.
struct Job {
  const Algorithm* algorithm;
  nlohmann::json options;
  bool has_include;  ///< Whether the user named the weights to take.
  std::vector<size_t> layers;
};

/// The result of a run, before anything is done to the model. The vectors run in parallel.
struct Staged {
  std::vector<Layer> layers;
  std::vector<std::shared_ptr<const PackedWeight>> packed;
  SmashReport report;
};

SmashConfig with_default_algorithm(SmashConfig config) {
  if (config.steps().empty()) config.add("rtn", {{"bits", 8}});
  return config;
}

std::vector<std::vector<at::Tensor>> probes_of(const Model& model, const SmashConfig& config) {
  constexpr int64_t kMostBatches = 4;
  std::vector<std::vector<at::Tensor>> probes;
  for (int64_t i = 0; i < std::min(kMostBatches, config.data().size()); ++i) {
    probes.push_back(config.data().batch(i).inputs);
  }
  if (probes.empty() && !model.example_inputs().empty()) {
    probes.push_back(DataModule({{model.example_inputs()}}).batch(0).inputs);
  }
  return probes;
}

bool is_open(const Layer& layer) {
  return layer.usage.role != Role::kOther && !is_packed(layer.tensor());
}

/// The config's algorithms in running order. No two may take the same weight.
std::vector<Job> jobs_of(const SmashConfig& config, const std::vector<Layer>& layers) {
  const std::vector<bool> allowed = select(layers, config.target_modules());
  std::vector<const Algorithm*> taken_by(layers.size());
  std::vector<Job> jobs;
  for (const SmashConfig::Step& step : config.steps()) {
    const Algorithm& algorithm = find_algorithm(step.algorithm);
    const nlohmann::json options = complete_options(algorithm, step.options);
    const TargetModules targets = parse_targets(options.at("target_modules"));
    const std::vector<bool> chosen = select(layers, targets);
    Job job{&algorithm, options,
            !targets.include.empty() || !config.target_modules().include.empty()};
    for (size_t i = 0; i < layers.size(); ++i) {
      if (!allowed[i] || !chosen[i] || !is_open(layers[i])) continue;
      if (taken_by[i] != nullptr) {
        fail("{} and {} would both compress '{}'; give them target_modules that do not overlap",
             taken_by[i]->name, algorithm.name, layers[i].name());
      }
      taken_by[i] = &algorithm;
      job.layers.push_back(i);
    }
    if (job.layers.empty()) {
      fail(
          "{} has nothing to compress: it is given no uncompressed linear, convolution, embedding, "
          "attention or recurrent weight",
          algorithm.name);
    }
    jobs.push_back(std::move(job));
  }
  std::ranges::stable_sort(jobs, {}, &Job::algorithm);  // They point into the ordered table.
  return jobs;
}

/// The report of the model as it is. Weights that are packed already keep their earlier plan.
SmashReport report_before(const Model& model, const std::vector<Layer>& layers) {
  SmashReport report;
  for (const Layer& layer : layers) {
    const at::Tensor& tensor = layer.tensor();
    report.weights.push_back({.name = layer.name(),
                              .tied = {layer.names.begin() + 1, layer.names.end()},
                              .shape = tensor.sizes().vec(),
                              .original_bytes = tensor.numel() * tensor.element_size()});
  }
  apply_plan(model.attachments(), report);
  for (size_t i = 0; i < layers.size(); ++i) {
    WeightReport& weight = report.weights[i];
    const at::Tensor& tensor = layers[i].tensor();
    weight.role = layers[i].usage.role;
    if (is_packed(tensor)) {
      describe(source_of(tensor)->packed->unpack(), *source_of(tensor)->packed, weight);
      if (weight.algorithm.empty()) weight.skipped = "packed already";
      continue;
    }
    describe(tensor.scalar_type(), weight);
    weight.original_bytes = weight.bytes;
    weight.algorithm.clear();
    weight.remark.clear();
    weight.skipped = is_open(layers[i]) ? "not in target_modules" : layers[i].usage.remark;
  }
  return report;
}

void check_values(const Layer& layer, bool is_compressed) {
  const at::Tensor& tensor = layer.tensor();
  if (!layer.is_parameter || !tensor.is_floating_point() || is_packed(tensor)) return;
  if (is_compressed && !tensor.is_cpu()) {
    fail("'{}' is on {}, but packed weights run on the CPU only", layer.name(),
         tensor.device().str());
  }
  if (tensor.layout() != at::kStrided || tensor.numel() == 0) return;
  const auto [least, most] = dense(tensor).aminmax();
  const double peak = std::abs(at::maximum(-least, most).item<double>());
  if (std::isnan(peak)) fail("'{}' holds NaN, so the model is damaged", layer.name());
  if (is_compressed && peak > std::numeric_limits<float>::max()) {
    fail("'{}' holds infinity, which cannot be compressed", layer.name());
  }
}

bool is_head(const Layer& layer) {
  return std::ranges::any_of(layer.names, [](const std::string& name) {
    return ('.' + name).ends_with(".lm_head.weight");
  });
}

/// Whether a tensor that packing will not reach has the same storage.
bool shares_storage(const Layer& layer) {
  const c10::Storage& storage = layer.tensor().storage();
  const auto is_on_it = [&](const at::Tensor& holder) {
    return holder.has_storage() && holder.storage().is_alias_of(storage);
  };
  return std::cmp_greater(storage.use_count(), std::ranges::count_if(layer.holders, is_on_it));
}

void append(std::string& remarks, const std::string& remark) {
  remarks += remarks.empty() || remark.empty() ? remark : "; " + remark;
}

/// Null if the weight stays as it is.
std::shared_ptr<const PackedWeight> compress(const Job& job, const Layer& layer, bool strict,
                                             WeightReport& weight) {
  const bool is_shared = shares_storage(layer);
  const Source* source = source_of(layer.tensor());
  const WeightInput input = {.values = dense(layer.tensor()).detach(),
                             .axes = matrix_axes(layer.tensor().dim(), layer.usage.output_axis),
                             .masked = source != nullptr && source->mask.defined(),
                             .is_default_head = !job.has_include && is_head(layer)};
  const Outcome outcome = job.algorithm->compress(input, job.options);
  if (!outcome.weight || outcome.weight->bytes() >= weight.bytes) {
    weight.skipped = outcome.weight ? fmt::format("{} would be no smaller than {}",
                                                  outcome.weight->format(), weight.format)
                                    : outcome.remark;
    if (strict) fail("{}, which strict does not allow", weight.skipped);
    return nullptr;
  }
  weight.algorithm = job.algorithm->name;
  weight.skipped.clear();
  weight.remark = layer.usage.remark;
  append(weight.remark, outcome.remark);
  if (strict && !weight.remark.empty()) fail("{}, which strict does not allow", weight.remark);
  append(weight.remark, outcome.advice);
  if (is_shared) append(weight.remark, "a view or an autograd graph still holds its float values");
  if (!layer.usage.fusable) weight.kernel = kDenseKernel;
  auto packed = std::make_shared<const PackedWeight>(*outcome.weight);
  describe(*outcome.weight, *packed, weight);
  return packed;
}

Staged stage(const Model& model, const SmashConfig& config, const ProgressCallback& progress) {
  const at::NoGradGuard no_grad;
  Staged staged{.layers = find_layers(model, probes_of(model, config))};
  const std::vector<Job> jobs = jobs_of(config, staged.layers);
  staged.report = report_before(model, staged.layers);
  staged.packed.resize(staged.layers.size());

  Progress done{.stage = "Compressing"};
  std::vector<bool> chosen(staged.layers.size());
  for (const Job& job : jobs) {
    for (const size_t i : job.layers) {
      chosen[i] = true;
      done.total += staged.layers[i].tensor().numel();
    }
  }
  for (size_t i = 0; i < chosen.size(); ++i) check_values(staged.layers[i], chosen[i]);

  for (const Job& job : jobs) {
    for (const size_t i : job.layers) {
      if (progress) progress(done);
      WeightReport& weight = staged.report.weights[i];
      try {
        staged.packed[i] = compress(job, staged.layers[i], config.strict(), weight);
      } catch (const Error& error) {
        throw Error(error.kind(), fmt::format("{} cannot compress '{}': {}", job.algorithm->name,
                                              weight.name, error.what()));
      }
      done.done += weight.elements();
    }
  }
  if (progress) progress(done);
  if (std::ranges::count(staged.packed, nullptr) == std::ssize(staged.packed)) {
    const WeightReport& first = staged.report.weights[jobs.front().layers.front()];
    fail("nothing was compressed; '{}', for one, was skipped: {}", first.name, first.skipped);
  }
  return staged;
}

}  // namespace

SmashReport preview(const Model& model, const SmashConfig& config,
                    const ProgressCallback& progress) {
  return stage(model, with_default_algorithm(config), progress).report;
}

SmashedModel smash(const Model& model, const SmashConfig& config,
                   const ProgressCallback& progress) {
  SmashConfig effective = with_default_algorithm(config);
  Staged staged = stage(model, effective, progress);
  SmashedModel smashed(model, std::move(effective), std::move(staged.report));
  // Nothing from here on can be refused.
  for (size_t i = 0; i < staged.layers.size(); ++i) {
    if (staged.packed[i] == nullptr) continue;
    for (const at::Tensor& holder : staged.layers[i].holders) {
      set_source(holder, {.packed = staged.packed[i]});
    }
  }
  return smashed;
}

SmashedModel::SmashedModel(const Model& model, SmashConfig config, SmashReport report)
    : Model(model), config_(std::move(config)), report_(std::move(report)) {
  const auto attach_from = [&](const auto& owner) {
    if (owner == nullptr) return;
    for (auto& [name, text] : owner->attachments()) attach(name, std::move(text));
  };
  attach_from(config_.tokenizer());
  attach_from(config_.processor());
  attach(kConfigAttachment, config_.to_json().dump());
  attach(kPlanAttachment, plan_text(report_));
}

SmashReport SmashedModel::report() const {
  SmashReport report = report_;
  for (const ModuleTensor& entry : tensors_of(module())) {
    const auto weight = std::ranges::find(report.weights, entry.name(), &WeightReport::name);
    if (weight == report.weights.end() || !is_packed(entry.tensor())) continue;
    const PackedWeight::Calls& calls = source_of(entry.tensor())->packed->calls();
    weight->fused_calls = calls.fused;
    weight->dense_fallbacks = calls.dense;
  }
  return report;
}

void SmashedModel::save(const std::filesystem::path& path) const {
  torchsmash::save(module(), path, attachments());
}

}  // namespace torchsmash
