#include "torchsmash/pipeline/weight_slot.h"

#include <algorithm>
#include <array>

#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/calibration/statistics_file.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/pipeline/safeguards.h"

namespace torchsmash {
namespace {

/// What the algorithms of each `Stage` do to a weight.
constexpr std::array kVerbs = {
    "",       "zero the inputs of", "prune",     "scale",
    "rotate", "compress",           "factorize", "quantize the inputs of"};

/// Why `job` does not take a weight that its targets choose; empty if it does.
std::string obstacle_to(const Job& job, const WeightSlot& slot) {
  const Layer& layer = slot.layer;
  const Algorithm& algorithm = *job.algorithm;
  if (layer.safeguard.precision == Precision::kExact) return layer.safeguard.reason;
  if (algorithm.takes_inner_layers_only && layer.usage.is_embedding())
    return algorithm.name + " takes no table";
  if (algorithm.takes_inner_layers_only && layer.usage.head != Head::kNo && !job.has_include)
    return algorithm.name + " takes the output layer only with `include`";
  // One range is too coarse for channels that are never summed, and no kernel gains from it.
  if (algorithm.stage == Stage::kRange && is_depthwise_layer(layer.usage, slot.rows) &&
      !job.has_include)
    return algorithm.name + " takes a depthwise convolution only with `include`";
  if (algorithm.stage == Stage::kFactor && layer.usage.may_be_grouped())
    return algorithm.name + " takes no grouped convolution";
  if (serves_quantizer(algorithm) && slot.quantizer() == nullptr) return "no quantizer takes it";
  return "";
}

void read_file_of(Job& job, const std::vector<Layer>& layers,
                  const std::vector<WeightSlot>& slots) {
  const std::string path = job.options.value(job.algorithm->file_option, "");
  if (path.empty()) return;
  job.collected = read_statistics(path, layers);
  for (const WeightSlot& slot : slots) {
    if (slot.at(job.algorithm->stage) != &job) continue;
    const int64_t count =
        job.collected[slot.index].defined() ? job.collected[slot.index].numel() : 1;
    const int64_t channels = slot.rows.channels();
    const Usage& usage = slot.layer.usage;
    if (count == 1 || count == channels ||
        ((usage.may_be_grouped() || !usage.fusable) && count % channels == 0))
      continue;
    fail("'{}' has {} values for '{}', which has {} input channels", path, count, slot.layer.path(),
         channels);
  }
}

void assign_job(Job& job, const SmashConfig& config, const std::vector<Layer>& layers,
                std::vector<WeightSlot>& slots) {
  const Algorithm& algorithm = *job.algorithm;
  const auto [chosen, has_include] = Targeted(config, job.options, layers);
  job.has_include = has_include;
  std::string obstacle =
      "it is given no unquantized linear, convolution, embedding, attention or recurrent weight";
  // The layers of a streamed checkpoint hold no tensors.
  if (std::ranges::any_of(
          layers, [](const Layer& layer) { return std::ranges::any_of(layer.holders, is_packed); }))
    obstacle += "; to change compressed ones, start from the original";
  bool takes_any = false;
  for (WeightSlot& slot : slots) {
    if (!chosen[slot.index]) continue;
    const std::string& name = slot.layer.name();
    if (slot.rows.has_thresholds)
      fail(
          "{} cannot take '{}', which has input thresholds already; give it in one run with "
          "activation_sparsity",
          algorithm.name, name);
    if (!slot.rows.read) continue;
    if (const std::string reason = obstacle_to(job, slot); !reason.empty()) {
      obstacle = fmt::format("'{}', for one, is passed over: {}", name, reason);
      slot.passed_over = reason;
      continue;
    }
    if (const Job* other = slot.at(algorithm.stage)) {
      fail("{} and {} would both {} '{}'; give them target_modules that do not overlap",
           other->algorithm->name, algorithm.name, kVerbs.at(static_cast<size_t>(algorithm.stage)),
           name);
    }
    slot.jobs.push_back(&job);
    takes_any = true;
  }
  if (!takes_any) fail("{} has nothing to compress: {}", algorithm.name, obstacle);
  read_file_of(job, layers, slots);
}

/// A scaling algorithm leaves the format to another quantizer, and must not seem to decide it.
void check_formats_agree(const WeightSlot& slot) {
  const Job* scaler = slot.at(Stage::kScale);
  const Job* quantizer = slot.at(Stage::kQuantize);
  if (scaler == nullptr || quantizer == nullptr) return;
  for (const Option& option : options_of<Awq>()) {  // It has the format's options alone.
    if (!scaler->given.contains(option.name) ||
        quantizer->options.value(option.name, nlohmann::json()) == scaler->given[option.name])
      continue;
    fail("{0} stores '{1}', and {2} only scales it; give {3} to {0}", quantizer->algorithm->name,
         slot.layer.name(), scaler->algorithm->name, option.name);
  }
}

/// Returns what a layer goes through in place of the config's algorithms, if anything.
std::vector<SmashConfig::Step> steps_for(const Layer& layer) {
  const Safeguard& safeguard = layer.safeguard;
  SmashConfig config;
  if (safeguard.precision == Precision::kHalf) {
    config.add("half");
  } else if (safeguard.precision != Precision::kDefault) {
    config.add("rtn:bits=8");
  } else if (safeguard.static_bits > 0) {
    // The patches of an image are alike, so less damping would overfit the late layers.
    config
        .add(fmt::format("gptq:bits={},group_size=row,drift=true,damping=0.2",
                         safeguard.static_bits))
        .add(fmt::format("static_activations:headroom=1.25,bias_correction=false,min_inputs={}",
                         kMinStaticPatches));
    // It gains ResNets 1 to 3 dB. The more sensitive models that need 7 bits may lose as much.
    // Groups would share their scales, although their channels are unrelated.
    if (safeguard.static_bits == 6 && !layer.usage.may_be_grouped())
      config.add("smoothquant:alpha=0.25");
  } else if (safeguard.rotated_bits > 0) {
    add_calibrated_default(config, safeguard.rotated_bits);
  }
  return config.steps();
}

}  // namespace

Targeted::Targeted(const SmashConfig& config, const nlohmann::json& options,
                   const std::vector<Layer>& layers)
    : chosen(select(layers, config.target_modules())) {
  const TargetModules targets = parse_targets(options.at("target_modules"));
  has_include = !targets.include.empty() || !config.target_modules().include.empty();
  const std::vector<bool> own = select(layers, targets);
  for (size_t i = 0; i < layers.size(); ++i) chosen[i] = chosen[i] && own[i];
}

Job* WeightSlot::at(Stage stage) const {
  const auto found =
      std::ranges::find(jobs, stage, [](const Job* job) { return job->algorithm->stage; });
  return found == jobs.end() ? nullptr : *found;
}

const Job* WeightSlot::quantizer() const {
  for (const Stage stage : {Stage::kQuantize, Stage::kScale}) {
    if (const Job* job = at(stage)) return job;
  }
  return at(Stage::kFactor);
}

Needs WeightSlot::needs() const {
  Needs most = Needs::kNothing;
  for (const Job* job : jobs) most = std::max(most, job->needs);
  return layer.usage.is_embedding() ? Needs::kNothing : most;
}

bool WeightSlot::is_loss_aware() const {
  return needs() != Needs::kNothing && std::ranges::any_of(jobs, [](const Job* job) {
           return job->algorithm->is_loss_aware && job->algorithm->is_loss_aware(job->options);
         });
}

std::vector<WeightSlot> assign(const SmashConfig& config, const std::vector<Layer>& layers,
                               std::vector<WeightRows> rows, const SmashReport& report,
                               std::deque<Job>& jobs) {
  std::vector<WeightSlot> slots;
  slots.reserve(layers.size());
  for (size_t i = 0; i < layers.size(); ++i)
    slots.push_back({i, layers[i], std::move(rows[i]), report.weights[i]});
  for (const SmashConfig::Step& step : config.steps()) {
    const Algorithm& algorithm = find_algorithm(step.algorithm);
    if (!algorithm.pass) jobs.push_back({&algorithm, step.options});
  }
  for (const bool serves : {false, true}) {
    for (Job& job : jobs) {
      if (serves_quantizer(*job.algorithm) == serves) assign_job(job, config, layers, slots);
    }
  }
  for (WeightSlot& slot : slots) {
    const std::vector<SmashConfig::Step> steps = steps_for(slot.layer);
    if (slot.jobs.empty() || steps.empty()) continue;
    slot.jobs = c10::fmap(steps, [&](const SmashConfig::Step& step) {
      return &jobs.emplace_back(Job{&find_algorithm(step.algorithm), step.options});
    });
  }
  if (config.plan()) follow_plan(config, layers, slots, jobs);
  const std::vector<const Algorithm*> table = algorithm_table();
  for (WeightSlot& slot : slots) {
    std::ranges::sort(slot.jobs, {},
                      [&](const Job* job) { return std::ranges::find(table, job->algorithm); });
    check_formats_agree(slot);
  }
  return slots;
}

}  // namespace torchsmash
