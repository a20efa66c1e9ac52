#include "torchsmash/passes/mixed_precision/candidates.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/pipeline/compress_weights.h"
#include "torchsmash/pipeline/weight_slot.h"
#include "torchsmash/weights/format/trellis.h"

namespace torchsmash {
namespace {

using nlohmann::json;
using Items = std::vector<std::string>;

Items or_else(const json& option, const Items& usual) {
  return items_of(option).empty() ? usual : items_of(option);
}

/// Returns those of the codebooks that have this width, or else plain codes.
Items suiting(Items codebooks, int bits, bool takes_trellis) {
  std::erase_if(codebooks, [&](const std::string& name) {
    return name == "trellis" ? bits > kMaxTrellisBits || !takes_trellis
                             : name != "none" && bits != 4;
  });
  return codebooks.empty() ? Items{"none"} : codebooks;
}

/// Where a list is "auto", what the user gave the quantizer or the pruner settles it.
std::vector<LayerChoice> formats_of(const json& options, const Job& quantizer, const Job* pruner,
                                    bool rotates) {
  const json& given = quantizer.given;
  if (quantizer.algorithm->quantization == nullptr)
    fail("mixed_precision chooses bits, which {} does not have", quantizer.algorithm->name);
  for (const char* key : {"bits", "head_bits", "format"}) {
    if (given.contains(key) && quantizer.algorithm->stage <= Stage::kQuantize)
      fail(
          "mixed_precision chooses the bits, so {} takes no {}; list them as in "
          "mixed_precision:bits=3/4",
          quantizer.algorithm->name, key);
  }
  const Items groups = or_else(options["group_size"], given.contains("group_size")
                                                          ? Items{as_typed(given["group_size"])}
                                                          : Items{"32", "128", "row"});
  const bool has_usual_groups =
      items_of(options["group_size"]).empty() && !given.contains("group_size");
  Items codebooks = {"none"};
  if (given.contains("codebook")) {
    codebooks.push_back(given["codebook"]);
  } else if (quantizer.options.contains("codebook")) {
    codebooks.emplace_back("iq4_nl");
    if (rotates) codebooks.emplace_back("trellis");  // Its levels are for rotated weights.
  }
  codebooks = or_else(options["codebook"], codebooks);
  Items sparsities = {"none"};
  if (pruner != nullptr)
    sparsities.push_back(
        as_typed(pruner->options[pruner->options["pattern"] == "none" ? "sparsity" : "pattern"]));
  std::vector<LayerChoice> formats;
  for (const std::string& bits : or_else(options["bits"], {"2", "3", "4", "5", "6", "8", "16"})) {
    for (const std::string& sparsity : or_else(options["sparsity"], sparsities)) {
      for (const std::string& group : groups) {
        // A trellis gains little from small groups, and cannot keep zeros.
        const bool takes_trellis = sparsity == "none" && (group == "row" || !has_usual_groups);
        for (const std::string& codebook : suiting(codebooks, std::stoi(bits), takes_trellis)) {
          json keys = sparsity_keys(sparsity);
          keys.update({{"bits", bits}, {"group_size", group}, {"codebook", codebook}});
          if (std::ranges::count(formats, parse_choice(keys)) == 0)
            formats.push_back(parse_choice(keys));
        }
      }
    }
  }
  if (std::ranges::count(items_of(options["codebook"]), "trellis") > 0 &&
      std::ranges::count(formats, Rtn::Codebook::kTrellis, &LayerChoice::codebook) == 0)
    fail("a trellis has 2 to {} bits and no sparsity, as none of the candidates does",
         kMaxTrellisBits);
  std::ranges::stable_sort(formats, {}, &LayerChoice::bits);
  return formats;
}

}  // namespace

Candidates::Candidates(const PendingModel& blank, const SmashConfig& config, const Request& request)
    : blank_(blank), target_(export_target_of(config.get(MixedPrecision::kName))) {
  json options = config.get(MixedPrecision::kName);
  for (const char* key : {"bits", "group_size", "codebook", "activation_bits"}) {
    if (target_ != nullptr && items_of(options[key]).empty())
      options[key] = target_->lists.value(key, "none");
  }
  std::deque<Job> jobs;
  const std::vector<WeightSlot> slots =
      assign(config, blank.layers, weights_of(blank), blank.report, jobs);
  const std::vector<bool> chosen = select(blank.layers, parse_targets(options["target_modules"]));
  const auto job_at = [&](Stage stage) -> const Job* {
    const auto found =
        std::ranges::find(jobs, stage, [](const Job& job) { return job.algorithm->stage; });
    return found == jobs.end() ? nullptr : &*found;
  };
  for (size_t i = 0; i < chosen.size(); ++i) {
    const Usage& usage = blank.layers[i].usage;
    const bool is_inner = !usage.is_embedding() && usage.head == Head::kNo;
    const auto may = [&](Stage stage) {
      return job_at(stage) == nullptr ? is_inner : slots[i].at(stage) != nullptr;
    };
    layers_.push_back({blank.layers[i].name(), chosen[i] && slots[i].quantizer() != nullptr,
                       may(Stage::kPrune), may(Stage::kRange)});
    if (target_ != nullptr && !chosen[i] && slots[i].quantizer() != nullptr)
      fail("a search for {} chooses every format, so exclude '{}' from the quantizer too",
           target_->name, layers_.back().name);
    if (layers_.back().is_searched && formats_.empty())
      formats_ = formats_of(options, *slots[i].quantizer(), job_at(Stage::kPrune),
                            job_at(Stage::kRotate) != nullptr);
  }
  if (formats_.empty()) fail("mixed_precision is given no weight that a quantizer takes");
  for (size_t i = 0; i < layers_.size(); ++i) {
    const LayerRules& leader = layers_[leader_of(i)];
    if (leader.is_searched != layers_[i].is_searched)
      fail("{} fuses '{}' with '{}', so exclude both or neither", target_->name, layers_[i].name,
           leader.name);
  }
  const Limits& limits = request.limits;
  const bool gains = std::isfinite(
      std::min({limits.largest_activation, limits.peak_activations, limits.total, limits.bops}));
  const Job* ranges = job_at(Stage::kRange);
  const Items usual = ranges != nullptr ? Items{as_typed(ranges->options["bits"])}
                      : gains           ? Items{"none", "8", "4"}
                                        : Items{"none"};
  for (const std::string& bits : or_else(options["activation_bits"], usual))
    activation_bits_.push_back(
        parse_choice({{"bits", 8}, {"activation_bits", bits}}).activation_bits);
}

size_t Candidates::leader_of(size_t layer) const {
  if (target_ == nullptr) return layer;
  const auto leader =
      std::ranges::find(layers_, target_->leader_of(layers_[layer].name), &LayerRules::name);
  return leader != layers_.end() ? leader - layers_.begin() : layer;
}

LayerChoice Candidates::nearest_allowed(size_t layer, LayerChoice choice) const {
  if (target_ != nullptr) choice = target_->nearest_for(blank_.layers[layer], choice);
  if (!layers_[layer].may_quantize_inputs) choice.activation_bits = 0;
  if (!layers_[layer].may_be_pruned)
    std::tie(choice.sparsity, choice.pattern) = std::pair(0.0, NmPattern{});
  return choice;
}

Plan Candidates::uniform(const LayerChoice& choice) const {
  Plan plan;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i].is_searched) plan.layers[layers_[i].name] = nearest_allowed(i, choice);
  }
  return plan;
}

SmashConfig without_calibration(const SmashConfig& config) {
  json steps = json::array();
  for (const SmashConfig::Step& step : config.steps()) {
    const Algorithm& algorithm = find_algorithm(step.algorithm);
    const json all = complete_options(algorithm, step.options);
    json options = step.options;
    options["name"] = step.algorithm;
    if (!(algorithm.pass && algorithm.pass->phase == Phase::kPlan) &&
        needs_of(algorithm, all) != Needs::kNothing) {
      const bool quantizes =
          algorithm.quantization != nullptr &&
          (algorithm.stage == Stage::kQuantize || !has_stage(config, Stage::kQuantize));
      if (!quantizes && algorithm.stage != Stage::kPrune) continue;
      const Algorithm& stand_in = find_algorithm(quantizes ? Rtn::kName : Magnitude::kName);
      options = {{"name", stand_in.name}, {"target_modules", all["target_modules"]}};
      for (const Option& option : stand_in.options) {
        if (all.contains(option.name)) options[option.name] = all[option.name];
      }
      if (quantizes) options["clip"] = true;
    }
    steps.push_back(options);
  }
  SmashConfig result = config;
  return result.set("algorithms", steps).set_strict(false);
}

}  // namespace torchsmash
