#include "torchsmash/config/recipe.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/config/registry.h"

namespace torchsmash {
namespace {

bool has_algorithm(const SmashConfig& config,
                   const std::function<bool(const Algorithm&)>& matches) {
  return std::ranges::any_of(config.steps(), [&](const SmashConfig::Step& step) {
    return matches(find_algorithm(step.algorithm));
  });
}

}  // namespace

void add_calibrated_default(SmashConfig& config, int bits) {
  config.add("hadamard")
      .add(fmt::format("gptq:bits={0},group_size=row,head_bits={0},drift=true,loss_aware=true",
                       bits));
}

Recipe::Recipe(SmashConfig given) : config(std::move(given)), is_default(config.steps().empty()) {
  for (const Algorithm* algorithm : algorithm_table()) {
    const auto count =
        std::ranges::count(config.steps(), algorithm->name, &SmashConfig::Step::algorithm);
    if (!algorithm->pass || count == 0) continue;
    if (count > 1) fail("{} works on the whole model, and can be added only once", algorithm->name);
    if (algorithm->pass->resolve != nullptr) algorithm->pass->resolve(config);
  }
  if (is_default && !config.data().empty()) {
    add_calibrated_default(config, kCalibratedBits);
  } else if (is_default || (has_algorithm(config, serves_quantizer) && !has_quantizer(config))) {
    // With one scale a row, the sums over static inputs can stay in int32.
    config.add(has_stage(config, Stage::kRange) ? "rtn:bits=8,group_size=row" : "rtn:bits=8");
  }
  passes = passes_of(config);
}

std::vector<PassStep> passes_of(const SmashConfig& config) {
  std::vector<PassStep> passes;
  for (const Algorithm* algorithm : algorithm_table()) {
    if (!algorithm->pass || (algorithm->pass->phase == Phase::kPlan && config.plan())) continue;
    for (const SmashConfig::Step& step : config.steps()) {
      if (step.algorithm == algorithm->name)
        passes.push_back({algorithm, complete_options(*algorithm, step.options)});
    }
  }
  return passes;
}

bool has_phase(const SmashConfig& config, Phase phase) {
  return std::ranges::any_of(passes_of(config),
                             [&](const PassStep& step) { return step.pass().phase == phase; });
}

bool has_stage(const SmashConfig& config, Stage stage) {
  return has_algorithm(config, [&](const Algorithm& one) { return one.stage == stage; });
}

bool has_quantizer(const SmashConfig& config) {
  return has_algorithm(config, [](const Algorithm& one) {
    return one.stage == Stage::kQuantize || one.quantization != nullptr;
  });
}

std::vector<std::filesystem::path> option_files(const SmashConfig& config) {
  std::vector<std::filesystem::path> files;
  for (const SmashConfig::Step& step : config.steps()) {
    const std::string path = step.options.value(find_algorithm(step.algorithm).file_option, "");
    if (!path.empty()) files.emplace_back(path);
  }
  return files;
}

const SmashConfig::Step* calibrated_step(const SmashConfig& config) {
  for (const SmashConfig::Step& step : config.steps()) {
    const Algorithm& algorithm = find_algorithm(step.algorithm);
    if (needs_of(algorithm, complete_options(algorithm, step.options)) != Needs::kNothing)
      return &step;
  }
  return nullptr;
}

}  // namespace torchsmash
