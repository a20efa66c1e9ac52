#include "torchsmash/smash/assignment.h"

#include "torchsmash/algorithms/rounding_options.h"
#include "torchsmash/calibration/statistics_file.h"
#include "torchsmash/fail.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/smash/algorithm_table.h"

namespace torchsmash {
namespace {

std::string_view verb_of(Stage stage) {
  constexpr std::array kVerbs = {
      "rewrite", "zero the inputs of", "prune",     "scale",
      "rotate",  "compress",           "factorize", "round the inputs of"};
  return kVerbs.at(static_cast<size_t>(stage));
}

/// Why `job` does not take a weight that its targets choose; empty if it does.
std::string obstacle_to(const Job& job, const Layer& layer, const Assignment& assigned) {
  const Algorithm& algorithm = *job.algorithm;
  if (layer.safeguard.precision == Precision::kExact) return layer.safeguard.reason;
  if (algorithm.takes_inner_layers_only && layer.usage.is_table())
    return algorithm.name + " takes no table";
  if (algorithm.takes_inner_layers_only && layer.usage.head != Head::kNo && !job.has_include)
    return algorithm.name + " takes the output layer only with `include`";
  if (algorithm.stage == Stage::kFactor && layer.usage.may_be_grouped)
    return algorithm.name + " takes no grouped convolution";
  if (serves_quantizer(algorithm) && assigned.quantizer() == nullptr)
    return "no quantizer takes it";
  return "";
}

void read_file_of(Job& job, const std::vector<Layer>& layers,
                  const std::vector<WeightRows>& weights) {
  const std::string path = job.options.value(job.algorithm->file_option, "");
  if (path.empty()) return;
  job.collected = read_statistics(path, layers);
  for (const WeightRows* weight : job.weights) {
    const size_t index = weight - weights.data();
    const int64_t count = job.collected[index].defined() ? job.collected[index].numel() : 1;
    const Usage& usage = layers[index].usage;
    if (count == 1 || count == weight->channels() ||
        ((usage.may_be_grouped || !usage.fusable) && count % weight->channels() == 0))
      continue;
    fail("'{}' has {} values for '{}', which has {} input channels", path, count,
         layers[index].path(), weight->channels());
  }
}

void assign_job(Job& job, const SmashConfig& config, const std::vector<Layer>& layers,
                const std::vector<WeightRows>& weights, std::vector<Assignment>& assigned) {
  const Algorithm& algorithm = *job.algorithm;
  const auto [chosen, has_include] = Targeted(config, job.options, layers);
  job.has_include = has_include;
  std::string obstacle =
      "it is given no unquantized linear, convolution, embedding, attention or recurrent weight";
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!chosen[i]) continue;
    if (weights[i].has_thresholds) {
      fail(
          "{} cannot take '{}', which has input thresholds already; give it in one run with "
          "activation_sparsity",
          algorithm.name, layers[i].name());
    }
    if (!weights[i].read) continue;
    if (const std::string reason = obstacle_to(job, layers[i], assigned[i]); !reason.empty()) {
      obstacle = fmt::format("'{}', for one, is passed over: {}", layers[i].name(), reason);
      assigned[i].passed_over = reason;
      continue;
    }
    if (const Job* other = assigned[i].at(algorithm.stage)) {
      fail("{} and {} would both {} '{}'; give them target_modules that do not overlap",
           other->algorithm->name, algorithm.name, verb_of(algorithm.stage), layers[i].name());
    }
    assigned[i].jobs.push_back(&job);
    job.weights.push_back(&weights[i]);
  }
  if (job.weights.empty()) fail("{} has nothing to compress: {}", algorithm.name, obstacle);
  read_file_of(job, layers, weights);
}

/// A scaling algorithm leaves the rounding to another quantizer, and must not seem to decide it.
void check_formats_agree(const Assignment& assigned, const Layer& layer) {
  const Job* scaler = assigned.at(Stage::kScale);
  const Job* quantizer = assigned.at(Stage::kQuantize);
  if (scaler == nullptr || quantizer == nullptr) return;
  for (const Option& option : rounding_options({})) {
    if (!scaler->given.contains(option.name) ||
        quantizer->options.value(option.name, nlohmann::json()) == scaler->given[option.name])
      continue;
    fail("{0} stores '{1}', and {2} only scales it; give {3} to {0}", quantizer->algorithm->name,
         layer.name(), scaler->algorithm->name, option.name);
  }
}

/// A layer whose safeguard asks for it is rounded as without data, whatever the others go through.
void back_off_to_eight_bits(const std::vector<Layer>& layers,
                            const std::vector<WeightRows>& weights,
                            std::vector<Assignment>& assigned, std::deque<Job>& jobs) {
  Job* plain = nullptr;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (assigned[i].jobs.empty() || layers[i].safeguard.precision == Precision::kDefault) continue;
    if (plain == nullptr) {
      const Algorithm& rtn = find_algorithm(Rtn::kName);
      const nlohmann::json given = {{"bits", 8}};
      jobs.push_back({&rtn, given, complete_options(rtn, given)});
      plain = &jobs.back();
    }
    for (Job* job : std::exchange(assigned[i].jobs, {plain})) std::erase(job->weights, &weights[i]);
    plain->weights.push_back(&weights[i]);
  }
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

Job* Assignment::at(Stage stage) const {
  const auto found =
      std::ranges::find(jobs, stage, [](const Job* job) { return job->algorithm->stage; });
  return found == jobs.end() ? nullptr : *found;
}

const Job* Assignment::quantizer() const {
  for (const Stage stage : {Stage::kQuantize, Stage::kScale}) {
    if (const Job* job = at(stage)) return job;
  }
  return at(Stage::kFactor);
}

std::vector<Assignment> assign(const SmashConfig& config, const std::vector<Layer>& layers,
                               const std::vector<WeightRows>& weights, std::deque<Job>& jobs) {
  for (const SmashConfig::Step& step : config.steps()) {
    const Algorithm& algorithm = find_algorithm(step.algorithm);
    if (takes_weights_one_by_one(algorithm))
      jobs.push_back({&algorithm, step.options, complete_options(algorithm, step.options)});
  }
  std::vector<Assignment> assigned(layers.size());
  for (const bool serves : {false, true}) {
    for (Job& job : jobs) {
      if (serves_quantizer(*job.algorithm) == serves)
        assign_job(job, config, layers, weights, assigned);
    }
  }
  back_off_to_eight_bits(layers, weights, assigned, jobs);
  if (config.plan()) follow_plan(config, layers, weights, assigned, jobs);
  for (size_t i = 0; i < layers.size(); ++i) {
    std::ranges::sort(assigned[i].jobs, {}, &Job::algorithm);  // By their places in the table.
    check_formats_agree(assigned[i], layers[i]);
  }
  return assigned;
}

}  // namespace torchsmash
