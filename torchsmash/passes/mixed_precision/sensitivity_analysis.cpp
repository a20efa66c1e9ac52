#include "torchsmash/passes/mixed_precision/sensitivity_analysis.h"

#include <numeric>

#include "torchsmash/base/fail.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/data/samples.h"
#include "torchsmash/evaluation/output_divergence.h"
#include "torchsmash/evaluation/timing.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/passes/mixed_precision/predicted_losses.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

// Effort is counted and not timed, so that a search gives the same plan on every run.
constexpr double kMacsToMeasureAll = 2e11;
constexpr double kMaxMacs = 7e12;  // About three minutes on two cores.
constexpr double kMacsOfAnchor = 6e11;
constexpr double kMacsOfPrediction = 3e11;
constexpr int64_t kMinAnchorBatches = 8;
constexpr int64_t kMaxSamples = 64;
constexpr int64_t kMaxBytesToSize = 64 << 20;  // A larger model has only some rows sketched.
constexpr int64_t kSampledRows = 32;

LayerChoice without_activations(LayerChoice choice) {
  choice.activation_bits = 0;
  return choice;
}

bool is_pruned_alike(const LayerChoice& a, const LayerChoice& b) {
  return a.sparsity == b.sparsity && a.pattern == b.pattern;
}

/// Keeps at least `count` evenly spread rows of each weight that an algorithm can take.
PendingModel with_sampled_rows(PendingModel blank, int64_t count) {
  for (size_t i = 0; i < blank.layers.size(); ++i) {
    Layer& layer = blank.layers[i];
    if (!blank.is_open(i)) continue;
    const int64_t axis = layer.axes()[0];
    const int64_t rows = layer.tensor().size(axis);
    const int64_t stride = std::max<int64_t>(rows / count, 1);
    // An embedding's first row is often zero, for padding, and would make so few rows look pruned.
    layer.holders = {dense(layer.tensor()).detach().slice(axis, stride / 2, rows, stride)};
    WeightReport& weight = blank.report.weights[i];
    weight.shape = layer.tensor().sizes().vec();
    weight.bytes = weight.bytes * layer.tensor().size(axis) / rows;
  }
  return blank;
}

/// Extrapolates the bytes of a weight with `rows` rows from one with fewer.
double bytes_with(int64_t rows, const PackedWeight& thin) {
  CompressedWeight weight = thin.unpack();
  const int64_t all = weight.bytes();
  weight.codebook = weight.input_scales = weight.input_thresholds = at::Tensor();
  const int64_t added = weight.bytes() * (rows - weight.rows()) / weight.rows();
  return static_cast<double>(all + added);
}

CallTrace trace_of(const SearchInputs& inputs) {
  const std::vector<at::Tensor> first = inputs.data.batch(0).inputs;
  const ScopedFloat32 as_float32(inputs.model, first);
  return trace_call(inputs.model, inputs.blank.layers, first);
}

/// Returns about `samples` samples of the data. Less than one means the start of a sequence.
std::vector<Batch> some_of(const DataModule& data, double samples, const Model& model) {
  Batch first = data.batch(0);
  const double batches =
      std::min<double>(samples, kMaxSamples) / static_cast<double>(samples_in(first));
  if (batches < 1 && model.backend().autoregressive() != nullptr && first.inputs.size() == 1) {
    const auto length =
        static_cast<int64_t>(batches * static_cast<double>(first.inputs[0].size(-1)));
    return {{{first.inputs[0].slice(-1, 0, std::max<int64_t>(64, length))}}};
  }
  const DataModule chosen = data.spread(std::max<int64_t>(1, static_cast<int64_t>(batches)));
  std::vector<Batch> result(chosen.size());
  for (int64_t i = 0; i < chosen.size(); ++i) result[i] = chosen.batch(i);
  return result;
}

}  // namespace

SensitivityAnalysis::SensitivityAnalysis(const SearchInputs& inputs)
    : inputs_(inputs),
      times_layers_(std::isfinite(inputs.request.limits.milliseconds)),
      candidates_(inputs.blank, inputs.config, inputs.request),
      sketch_config_(without_calibration(inputs.config)),
      trace_(trace_of(inputs)),
      options_(inputs.blank.layers.size()),
      leaders_(options_.size()) {
  std::iota(leaders_.begin(), leaders_.end(), 0);
}

bool SensitivityAnalysis::is_sketch_exact() const {
  return sketch_config_.steps() == inputs_.config.steps() &&
         candidates_.activation_bits() == std::vector{0};
}

PendingModel SensitivityAnalysis::without_data(PendingModel blank, Plan plan,
                                               Purpose purpose) const {
  for (auto& [name, choice] : plan.layers) choice.activation_bits = 0;
  return compress_weights(inputs_.model, std::move(blank),
                          SmashConfig(sketch_config_).set_plan(std::move(plan)), {}, purpose, {});
}

PendingModel SensitivityAnalysis::sketch(PendingModel blank, Plan plan) const {
  return without_data(std::move(blank), std::move(plan),
                      is_sketch_exact() ? Purpose::kTrial : Purpose::kSizes);
}

std::vector<size_t> SensitivityAnalysis::differences(const Choice& choice,
                                                     const Choice& other) const {
  std::vector<size_t> layers;
  for (size_t i = 0; i < choice.size(); ++i) {
    if (other.empty() || choice[leaders_[i]] != other[leaders_[i]]) layers.push_back(i);
  }
  return layers;
}

void SensitivityAnalysis::sketch_into(PendingModel& pending, const Choice& choice,
                                      const std::vector<size_t>& layers) const {
  if (layers.empty()) return;
  // The others stay, as the config may name them, but with few rows. An embedding's axes are told
  // apart by their lengths, so one is too few.
  PendingModel blank = with_sampled_rows(inputs_.blank, 2);
  for (const size_t i : layers) {
    blank.layers[i] = inputs_.blank.layers[i];
    blank.report.weights[i] = inputs_.blank.report.weights[i];
  }
  const PendingModel sketched = sketch(std::move(blank), plan_of(choice));
  for (const size_t i : layers) {
    pending.packed[i] = sketched.packed[i];
    pending.report.weights[i] = sketched.report.weights[i];
  }
}

void SensitivityAnalysis::borrow_notes(PendingModel& pending, const Choice& choice,
                                       const std::vector<size_t>& layers) const {
  for (const size_t i : layers) {
    const size_t own = leaders_[i];
    if (is_sketch_exact() || options_[own].empty()) continue;
    const OptionInfo& info = options_[own][choice[own]];
    WeightReport& weight = pending.report.weights[i];
    if (weight.error) weight.error = info.error;
    if (info.notes) std::tie(weight.algorithm, weight.remark) = *info.notes;
  }
}

Plan SensitivityAnalysis::plan_of(const Choice& choice) const {
  Plan plan;
  for (size_t i = 0; i < options_.size(); ++i) {
    const size_t own = leaders_[i];
    if (!options_[own].empty()) plan.layers[problem_.names[i]] = options_[own][choice[own]].choice;
  }
  return plan;
}

std::optional<Choice> SensitivityAnalysis::choice_of(const Plan& plan) const {
  Choice choice(options_.size());
  for (size_t i = 0; i < options_.size(); ++i) {
    if (options_[i].empty()) continue;
    if (!plan.layers.contains(problem_.names[i])) return std::nullopt;
    choice[i] =
        std::ranges::find(options_[i], plan.layers.at(problem_.names[i]), &OptionInfo::choice) -
        options_[i].begin();
    if (choice[i] == options_[i].size()) return std::nullopt;
  }
  return choice;
}

double SensitivityAnalysis::milliseconds(const PendingModel& pending) const {
  const DataModule first({inputs_.data.batch(0)});
  const ScopedFloat32 as_float32(inputs_.model, first.batch(0).inputs);
  const ScopedWeights scoped_weights(pending);
  const InferenceScope scope(inputs_.model);
  return median_milliseconds(
      [&] { wait_for(select_output(inputs_.model, scope.run(first.batch(0).inputs))); }, 1000);
}

void SensitivityAnalysis::add_option(size_t layer, const OptionInfo& info, const Cost& cost) {
  if (std::ranges::count(options_[layer], info.choice, &OptionInfo::choice) > 0) return;
  if (options_[layer].empty()) problem_.layers[layer].clear();
  problem_.is_searched[layer] = true;
  options_[layer].push_back(info);
  problem_.layers[layer].push_back(cost);
}

void SensitivityAnalysis::price(const LayerChoice& format) {
  const auto count = std::ssize(candidates_.formats());
  if (inputs_.progress)
    inputs_.progress({"Sizing candidates", static_cast<int64_t>(priced_), count});
  const Plan plan = candidates_.uniform(format);
  const bool is_thin = !times_layers_ && inputs_.blank.report.bytes() > kMaxBytesToSize;
  const PendingModel pending =
      without_data(is_thin ? with_sampled_rows(inputs_.blank, kSampledRows) : inputs_.blank, plan,
                   Purpose::kTrial);
  if (problem_.layers.empty())
    problem_ =
        problem_of(is_thin ? without_data(inputs_.blank, plan, Purpose::kSizes) : pending, trace_);
  std::optional<ScopedFloat32> as_float32;
  if (times_layers_) as_float32.emplace(inputs_.model, inputs_.data.batch(0).inputs);
  double layers_milliseconds = 0;
  for (size_t i = 0; i < options_.size(); ++i) {
    const Layer& layer = inputs_.blank.layers[i];

    if (!plan.layers.contains(layer.name())) continue;
    const int64_t rows = layer.tensor().size(layer.axes()[0]);
    Cost cost = cost_of(pending, i, trace_);
    if (is_thin)
      cost.bytes = pending.packed[i] == nullptr
                       ? static_cast<double>(inputs_.blank.report.weights[i].bytes)
                       : bytes_with(rows, *pending.packed[i]);
    if (times_layers_)
      cost.milliseconds = times_.milliseconds(layer, trace_.uses[i], pending.packed[i],
                                              pending.report.weights[i].format);
    layers_milliseconds += cost.milliseconds;
    for (const int bits : candidates_.activation_bits()) {
      LayerChoice choice = format;
      choice.activation_bits = bits;
      choice = candidates_.nearest_allowed(i, choice);
      Cost own = cost;
      own.input_bits = choice.activation_bits;
      if (own.input_bits != 0) {
        own.bops *= static_cast<double>(own.input_bits) / usual_input_bits(pending, i);
        own.bytes += static_cast<double>(4 * rows);  // The corrected bias.
      }
      const double error =
          pending.packed[i] == nullptr ? 0 : pending.report.weights[i].error.value_or(0);
      add_option(i, {choice, error}, own);
    }
  }
  if (times_layers_ && priced_ == 0)
    problem_.rest.milliseconds = std::max(0.0, milliseconds(pending) - layers_milliseconds);
  if (inputs_.progress && static_cast<int64_t>(priced_) + 1 == count)
    inputs_.progress({"Sizing candidates", count, count});
  ++priced_;
}

bool SensitivityAnalysis::is_small() const { return inputs_.blank.report.bytes() <= 4 << 20; }

void SensitivityAnalysis::price_smallest() {
  const std::vector<LayerChoice>& formats = candidates_.formats();
  while (priced_ < formats.size() && (is_small() || formats[priced_].bits == formats[0].bits))
    price(formats[priced_]);
}

// For an estimate, each sparsity has the format that is nearest to 4 bits in groups of 128.
std::vector<LayerChoice> SensitivityAnalysis::anchors(bool all) const {
  const auto remoteness = [](const LayerChoice& c) {
    return std::tuple(std::abs(c.bits - 4), c.codebook != Rtn::Codebook::kNone,
                      std::abs(c.group_size - 128));
  };
  std::vector<LayerChoice> formats = candidates_.formats();
  std::ranges::stable_sort(formats, {}, remoteness);
  std::vector<LayerChoice> chosen;
  for (const LayerChoice& format : formats) {
    if (all || std::ranges::none_of(
                   chosen, [&](const LayerChoice& c) { return is_pruned_alike(c, format); }))
      chosen.push_back(format);
  }
  for (const int bits : candidates_.activation_bits()) {
    if (bits != 0) chosen.push_back({.bits = 16, .activation_bits = bits});
  }
  return chosen;
}

// The real algorithms compress every layer to the anchor. Where gradients do not predict a layer's
// loss, the model runs with that layer alone.
void SensitivityAnalysis::measure(const LayerChoice& anchor, bool stands_for_others,
                                  const DataModule& calibration, const DataModule& held_out,
                                  std::optional<int64_t> class_axis) {
  const Plan plan = candidates_.uniform(anchor);
  const SmashConfig config = SmashConfig(inputs_.config).set_strict(false).set_plan(plan);
  const PendingModel pending =
      compress_weights(inputs_.model, inputs_.blank, config, calibration, Purpose::kTrial,
                       stands_for_others ? inputs_.progress : nullptr);
  const double macs = std::max(1.0, trace_.all_macs);
  double samples = kMaxSamples;
  std::vector<std::optional<double>> predicted(options_.size());
  if (stands_for_others && anchor.activation_bits == 0 && !inputs_.config.distance()) {
    samples = std::max(2.0, kMacsOfPrediction / macs);
    predicted = predict_losses(inputs_.model, pending, some_of(held_out, samples, inputs_.model),
                               class_axis);
  }
  double runs = 0;
  for (size_t i = 0; i < options_.size(); ++i) runs += options_[i].empty() || predicted[i] ? 0 : 1;
  runs *= static_cast<double>(anchors(!stands_for_others).size());
  const std::vector<Batch> batches =
      some_of(held_out, std::min(samples, kMaxMacs / (macs * std::max(1.0, runs))), inputs_.model);
  const ScopedFloat32 as_float32(inputs_.model, batches[0].inputs);
  const OutputDivergence divergence(inputs_.model, batches, class_axis, inputs_.config.distance());
  for (size_t i = 0; i < options_.size(); ++i) {
    if (inputs_.progress && stands_for_others)
      inputs_.progress({"Measuring layers", static_cast<int64_t>(i + 1), std::ssize(options_)});
    if (options_[i].empty()) continue;
    const LayerChoice own = plan.layers.at(problem_.names[i]);
    const bool is_activation_anchor = anchor.activation_bits != 0;
    if (is_activation_anchor ? own.activation_bits == 0 : std::ranges::count(measured_[i], own) > 0)
      continue;
    measured_[i].push_back(own);
    const ScopedWeights scoped_weights(pending, i);
    const double loss = pending.packed[i] == nullptr ? 0
                        : predicted[i]               ? *predicted[i]
                                                     : divergence.loss();
    const auto same = std::ranges::find_if(
        options_[i], [&](const OptionInfo& k) { return without_activations(k.choice) == own; });
    for (size_t option = 0; option < options_[i].size(); ++option) {
      OptionInfo& info = options_[i][option];
      if (!is_activation_anchor &&
          (stands_for_others ? is_pruned_alike(info.choice, own) && info.choice.bits != 16
                             : without_activations(info.choice) == own))
        info.notes = {pending.report.weights[i].algorithm, pending.report.weights[i].remark};
      double& sum = problem_.layers[i][option].loss;
      if (is_activation_anchor) {
        if (info.choice.activation_bits == own.activation_bits) sum += loss;
      } else if (without_activations(info.choice) == own) {
        sum += loss;
      } else if (stands_for_others && is_pruned_alike(info.choice, own) && same->error > 0) {
        sum += loss * std::pow(info.error / same->error, 2);
      }
    }
  }
}

std::vector<std::string> SensitivityAnalysis::drop_unscored() {
  std::vector<std::string> warnings;
  for (size_t i = 0; i < options_.size(); ++i) {
    std::vector<std::string> dropped;
    for (size_t option = options_[i].size(); option-- > 0;) {
      double& loss = problem_.layers[i][option].loss;
      if (std::isfinite(loss)) {
        loss = std::max(0.0, loss);
        continue;
      }
      dropped.insert(dropped.begin(), choice_json(options_[i][option].choice).dump());
      options_[i].erase(options_[i].begin() + static_cast<int64_t>(option));
      problem_.layers[i].erase(problem_.layers[i].begin() + static_cast<int64_t>(option));
    }
    if (dropped.empty()) continue;
    if (options_[i].empty())
      fail("every candidate for '{}' scores NaN or infinity; exclude it", problem_.names[i]);
    warnings.push_back(
        fmt::format("'{}' scores NaN or infinity with these candidates, which are dropped: {}",
                    problem_.names[i], fmt::join(dropped, " ")));
  }
  return warnings;
}

// A weight that the data never reaches would otherwise get the fewest bits, at any budget.
void SensitivityAnalysis::guess_unseen(std::vector<std::string>& warnings) {
  std::vector<double> rates;
  std::vector<size_t> unseen;
  for (size_t i = 0; i < options_.size(); ++i) {
    double loss = 0;
    double error = 0;
    for (size_t option = 0; option < options_[i].size(); ++option) {
      loss += problem_.layers[i][option].loss;
      error += std::pow(options_[i][option].error, 2);
    }
    if (error > 0 && options_[i].size() > 1)
      loss > 0 ? rates.push_back(loss / error) : unseen.push_back(i);
  }
  const double rate = rates.empty() ? 1 : quantile(rates, 0.5);
  for (const size_t i : unseen) {
    for (size_t option = 0; option < options_[i].size(); ++option)
      problem_.layers[i][option].loss = rate * std::pow(options_[i][option].error, 2);
    warnings.push_back(fmt::format(
        "'{}' has no effect on the output for this data, so it counts as a typical layer",
        problem_.names[i]));
    if (inputs_.config.strict()) fail("{}, which strict does not allow", warnings.back());
  }
}

void SensitivityAnalysis::merge_followers() {
  for (size_t i = 0; i < options_.size(); ++i) {
    const size_t leader = leaders_[i] = candidates_.leader_of(i);
    if (leader == i || options_[i].empty()) continue;
    for (size_t option = 0; option < options_[leader].size(); ++option) {
      const auto same =
          std::ranges::find(options_[i], options_[leader][option].choice, &OptionInfo::choice);
      if (same == options_[i].end())
        fail("'{}' lacks a candidate of '{}', whose format it must have", problem_.names[i],
             problem_.names[leader]);
      for (double Cost::* part : {&Cost::loss, &Cost::bytes, &Cost::bops, &Cost::milliseconds})
        problem_.layers[leader][option].*part +=
            problem_.layers[i][same - options_[i].begin()].*part;
    }
    options_[i].clear();
    problem_.layers[i] = {Cost()};
  }
}

std::vector<std::string> SensitivityAnalysis::complete(SearchReport& report) {
  while (priced_ < candidates_.formats().size()) price(candidates_.formats()[priced_]);
  const nlohmann::json options = inputs_.config.get(MixedPrecision::kName);
  const auto [held_out, calibration] = hold_out(inputs_.data);
  const auto layers = static_cast<double>(
      std::ranges::count_if(options_, [](const auto& all) { return !all.empty(); }));
  const double macs = std::max(1.0, trace_.all_macs);
  const auto samples = static_cast<double>(samples_in(inputs_.data.batch(0)) * inputs_.data.size());
  const double macs_for_all = static_cast<double>(anchors(true).size()) * macs *
                              (samples + layers * std::min<double>(samples / 4, kMaxSamples));
  const bool measures_all = options["sensitivity"] == "auto" ? macs_for_all <= kMacsToMeasureAll
                                                             : options["sensitivity"] == "measured";
  report.sensitivity = measures_all ? "measured" : "estimated";
  report.distance = inputs_.config.distance() ? "custom" : options["distance"].get<std::string>();
  std::optional<int64_t> class_axis;
  if (report.distance == "auto" || report.distance == "kl") {
    class_axis = find_class_axis(inputs_.model, inputs_.data.batch(0), inputs_.blank.layers,
                                 /*is_required=*/report.distance == "kl");
    report.distance = class_axis ? "kl" : "error";
  }

  const std::vector<LayerChoice> all = anchors(measures_all);
  // An estimate needs only the layers' losses relative to each other, which less data shows.
  const double batch_macs = macs * samples / static_cast<double>(inputs_.data.size());
  const int64_t batches =
      measures_all ? calibration.size()
                   : std::max(kMinAnchorBatches, static_cast<int64_t>(kMacsOfAnchor / batch_macs));
  measured_.assign(options_.size(), {});
  for (size_t i = 0; i < all.size(); ++i) {
    measure(all[i], !measures_all, calibration.spread(batches), held_out, class_axis);
    if (inputs_.progress && measures_all)
      inputs_.progress({"Measuring candidates", static_cast<int64_t>(i + 1), std::ssize(all)});
  }
  std::vector<std::string> warnings = drop_unscored();
  guess_unseen(warnings);
  merge_followers();
  return warnings;
}

}  // namespace torchsmash
