#include <map>

#include <set>
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/model/fixed_numbers.h"
#include "torchsmash/pipeline/weight_slot.h"

namespace torchsmash {
namespace {

using nlohmann::json;

size_t find_layer(const std::vector<Layer>& layers, const std::string& name) {
  for (size_t i = 0; i < layers.size(); ++i) {
    if (std::ranges::count(layers[i].names, name) > 0 || layers[i].name() == name + ".weight")
      return i;
  }
  const std::string similar = layers.empty() ? "" : nearest(name, names_of(layers, &Layer::name));
  fail("the plan names {:?}, which the model lacks{}", name,
       similar.empty() ? "" : fmt::format("; did you mean {:?}?", similar));
}

/// The plan's choices by layer. One for a stack of experts holds for each of its matrices.
std::vector<std::pair<std::string, LayerChoice>> choices_of(const Plan& plan,
                                                            const std::vector<Layer>& layers) {
  std::set<std::string> names;
  for (const Layer& layer : layers) names.insert(layer.name());
  std::vector<std::pair<std::string, LayerChoice>> choices;
  for (const auto& [name, choice] : plan.layers) {
    if (!names.contains(name + ".0")) choices.emplace_back(name, choice);
    for (int i = 0; names.contains(fmt::format("{}.{}", name, i)); ++i)
      choices.emplace_back(fmt::format("{}.{}", name, i), choice);
  }
  return choices;
}

/// Weights with equal options share a job.
class Variants {
 public:
  explicit Variants(std::deque<Job>& jobs) : jobs_(jobs) {}

  /// Returns the job for `base`, or else for the algorithm `usual`, with `changes` applied. A null
  /// in `changes` removes an option.
  Job* of(const Job* base, const char* usual, const json& changes) {
    const Algorithm& algorithm = base == nullptr ? find_algorithm(usual) : *base->algorithm;
    json given = base == nullptr ? json::object() : base->given;
    given.merge_patch(changes);
    Job*& job = known_[{&algorithm, given.dump()}];
    if (job != nullptr) return job;
    job = &jobs_.emplace_back(Job{&algorithm, parse_options(algorithm, given)});
    if (base != nullptr) job->collected = base->collected;
    return job;
  }

 private:
  std::deque<Job>& jobs_;
  std::map<std::pair<const Algorithm*, std::string>, Job*> known_;
};

json quantization_changes(const json& choice) {
  json changes = {{"bits", choice["bits"]},
                  {"head_bits", choice["bits"]},
                  {"group_size", choice["group_size"]},
                  {"format", nullptr},
                  {"codebook", choice.value("codebook", json())}};
  if (choice.contains("codebook")) changes.update({{"symmetric", nullptr}, {"offset", nullptr}});
  return changes;
}

std::vector<Job*> jobs_for(const LayerChoice& choice, const WeightSlot& usual, Variants& variants) {
  const json keys = choice_json(choice);
  const Job* quantizer = usual.quantizer();
  std::vector<Job*> jobs = {usual.at(Stage::kThreshold)};
  if (choice.sparsity > 0 || choice.pattern != NmPattern{}) {
    jobs.push_back(variants.of(usual.at(Stage::kPrune), Magnitude::kName,
                               {{"sparsity", keys.value("sparsity", json())},
                                {"pattern", keys.value("pattern", json())},
                                {"scope", nullptr}}));
  }
  if (choice.bits == 16) {
    jobs.push_back(variants.of(quantizer->algorithm->quantization == nullptr ? quantizer : nullptr,
                               Half::kName, json::object()));
  } else {
    if (quantizer != usual.at(Stage::kScale)) jobs.push_back(usual.at(Stage::kScale));
    jobs.insert(jobs.end(), {usual.at(Stage::kRotate),
                             variants.of(quantizer, nullptr, quantization_changes(keys))});
  }
  jobs.push_back(usual.at(Stage::kFactor));
  if (choice.activation_bits != 0)
    jobs.push_back(variants.of(usual.at(Stage::kRange), StaticActivations::kName,
                               {{"bits", choice.activation_bits}}));
  std::erase(jobs, nullptr);
  return jobs;
}

}  // namespace

void follow_plan(const SmashConfig& config, const std::vector<Layer>& layers,
                 std::vector<WeightSlot>& slots, std::deque<Job>& jobs) {
  Variants variants(jobs);
  std::vector<bool> is_planned(layers.size());
  for (const auto& [name, choice] : choices_of(*config.plan(), layers)) {
    const size_t i = find_layer(layers, name);
    if (is_planned[i]) fail("the plan names '{}' twice, also as {:?}", layers[i].name(), name);
    is_planned[i] = true;
    if (layers[i].usage.remark == kFixedNumbers) continue;
    if (slots[i].quantizer() == nullptr)
      fail("the plan names {:?}, which no quantizer takes", name);
    if (choice.activation_bits != 0 && layers[i].usage.is_embedding())
      fail("the plan gives activation bits to the embedding {:?}", name);
    slots[i].jobs = jobs_for(choice, slots[i], variants);
    for (const Job* job : slots[i].jobs) {
      if (job->needs != Needs::kNothing && config.data().empty())
        fail("the plan for {:?} needs calibration data", name);
    }
  }
}

}  // namespace torchsmash
