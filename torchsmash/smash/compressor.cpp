#include "torchsmash/smash/compressor.h"

#include <algorithm>

#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"
#include "torchsmash/smash/plan.h"

namespace torchsmash {

void check_values(const std::string& name, const at::Tensor& values, bool must_be_finite) {
  if (values.numel() == 0) return;
  const auto [least, most] = values.aminmax();
  const double peak = std::abs(at::maximum(-least, most).item<double>());
  if (std::isnan(peak)) fail("'{}' holds NaN, so the model is damaged", name);
  if (must_be_finite && peak > std::numeric_limits<float>::max()) {
    fail("'{}' holds infinity, which cannot be compressed; if it is a mask, exclude it", name);
  }
}

Compressor::Compressor(const SmashConfig& config, const std::vector<Layer>& layers,
                       const std::vector<WeightRows>& weights, SmashReport& report, Sink sink,
                       ProgressCallback progress)
    : layers_(layers),
      weights_(weights),
      report_(report),
      sink_(std::move(sink)),
      progress_(std::move(progress)),
      strict_(config.strict()),
      assigned_(assign(config, layers, weights, jobs_)),
      is_compressed_(layers.size()) {}

Needs Compressor::needs(size_t index) const {
  Needs most = Needs::kNothing;
  for (const Job* job : assigned_[index].jobs) most = std::max(most, job->needs());
  return layers_[index].usage.is_table() ? Needs::kNothing : most;
}

/// Calibration is long, so the size that it leads to is told from the start.
std::string Compressor::name_stage() const {
  constexpr const char* kPlain = "Compressing";
  bool calibrates = false;
  double bits = 0;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (!takes(i)) continue;
    const std::optional<double> each = planned_bits(layers_[i], weights_[i], assigned_[i]);
    if (!each || assigned_[i].at(Stage::kPrune) != nullptr ||
        assigned_[i].at(Stage::kFactor) != nullptr)
      return kPlain;
    calibrates = calibrates || needs(i) != Needs::kNothing;
    bits += *each * static_cast<double>(weights_[i].elements());
  }
  return calibrates
             ? fmt::format("{} to {:.2f} bits", kPlain, bits / static_cast<double>(done_.total))
             : kPlain;
}

std::string Compressor::algorithms_of(size_t index, bool quantizes) const {
  std::vector<std::string> names;
  for (const Job* job : assigned_[index].jobs) {
    if (quantizes || job->algorithm->stage <= Stage::kPrune) names.push_back(job->algorithm->name);
  }
  return fmt::format("{}", fmt::join(names, "+"));
}

/// With the quantizer if that makes the weight smaller, and else with what can go without it.
WeightPipeline::Attempt Compressor::best_attempt(size_t index, const LayerInputs* inputs,
                                                 const WeightPipeline::Sink& sink) const {
  const Assignment& assigned = assigned_[index];
  const WeightReport& before = report_.weights[index];
  const WeightPipeline pipeline(index, layers_[index], weights_[index], assigned, inputs);
  const auto attempt_with = [&](bool quantizes) {
    WeightPipeline::Attempt attempt = pipeline.store(before, quantizes, sink);
    attempt.report.algorithm +=
        (before.algorithm.empty() ? "" : "+") + algorithms_of(index, quantizes);
    return attempt;
  };
  std::string reason;
  if (assigned.quantizer() != nullptr) {
    WeightPipeline::Attempt attempt = attempt_with(true);
    if (!attempt.failed && attempt.report.bytes >= before.bytes) {
      attempt.failed = true;
      attempt.remark =
          fmt::format("{} would be no smaller than {}", attempt.report.format, before.format);
    }
    if (!attempt.failed || algorithms_of(index, false).empty()) return attempt;
    reason = attempt.remark;
  }
  WeightPipeline::Attempt attempt = attempt_with(false);
  append(attempt.remark, reason);
  if (assigned.at(Stage::kPrune) == nullptr) {
    attempt.failed = attempt.is_linear;  // It got no threshold.
  } else if (!attempt.is_sparse) {
    attempt.advice = "it has too few zeros to get smaller";
  }
  return attempt;
}

void Compressor::record(size_t index, WeightPipeline::Attempt attempt) {
  constexpr const char* kHeadAdvice = "an output layer can lose much below 8 bits";
  const Usage& usage = layers_[index].usage;
  WeightReport& weight = report_.weights[index];
  std::string remark = attempt.failed ? "" : usage.remark;
  append(remark, attempt.remark);
  if (strict_ && !remark.empty()) fail("{}, which strict does not allow", remark);
  if (attempt.failed) {
    weight.skipped = remark;
    return;
  }
  is_compressed_[index] = true;
  weight = std::move(attempt.report);
  weight.skipped.clear();
  weight.remark = remark;
  append(weight.remark, attempt.advice);
  if (assigned_[index].at(Stage::kPrune) != nullptr && weight.zeros == weight.elements())
    append(weight.remark, "nothing is left of it");
  if (!usage.fusable) weight.kernel = kDenseKernel;
  const Job* quantizer = assigned_[index].quantizer();
  if (usage.head == Head::kNo || attempt.bits >= 8 || quantizer->given.contains("head_bits"))
    return;
  if (usage.head == Head::kNamed && quantizer->has_include) return;
  append(weight.remark, kHeadAdvice);
  report_.warnings.push_back(fmt::format(
      "'{}' gives the logits, and {}; measure that, or give it 8 bits", weight.name, kHeadAdvice));
}

void Compressor::compress(size_t index, const LayerInputs& inputs, Journal& journal) {
  const auto compute = [&] {
    Outcome outcome;
    outcome.attempt = best_attempt(
        index, &inputs, [&](int64_t, const CompressedWeight& whole) { outcome.weight = whole; });
    return outcome;
  };
  conclude(index, [&] {
    const Outcome outcome = journal.settle(index, report_.weights[index], compute);
    if (!outcome.attempt.failed) sink_(index, 0, outcome.weight);
    return outcome.attempt;
  });
}

void Compressor::conclude(size_t index, const std::function<WeightPipeline::Attempt()>& attempt) {
  try {
    record(index, attempt());
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{} cannot compress '{}': {}", algorithms_of(index, true),
                                          weights_[index].name, error.what()));
  }
  done_.done += weights_[index].elements();
  if (progress_) progress_(done_);
}

void Compressor::compress_without_data() {
  for (Job& job : jobs_) {
    if (job.algorithm->make_pruner != nullptr && !job.weights.empty())
      job.pruner = job.algorithm->make_pruner(job.weights, job.options, progress_);
  }
  for (size_t i = 0; i < weights_.size(); ++i) done_.total += takes(i) ? weights_[i].elements() : 0;
  if (progress_ && !jobs_.empty()) {
    done_.stage = stage_ = name_stage();
    progress_(done_);
  }
  // Where a pruner runs, the sparsity should be its own, and not that of some table's unused rows.
  const bool prunes = std::ranges::any_of(jobs_, [](const Job& job) {
    return job.algorithm->stage == Stage::kPrune && !job.weights.empty();
  });
  for (size_t i = 0; i < weights_.size(); ++i) {
    const WeightReport& weight = report_.weights[i];
    counts_zeros_.push_back(!prunes || assigned_[i].at(Stage::kPrune) != nullptr ||
                            (weight.zeros && !weight.algorithm.empty()));
    if (takes(i) && needs(i) == Needs::kNothing)
      conclude(i, [&] { return best_attempt(i, nullptr, std::bind_front(sink_, i)); });
  }
}

void Compressor::finish() {
  for (size_t i = 0; i < weights_.size(); ++i) {
    WeightReport& weight = report_.weights[i];
    if (!counts_zeros_[i]) weight.zeros.reset();
    if (takes(i) || !assigned_[i].passed_over.empty())
      weight.safeguard = layers_[i].safeguard.reason;
    if (!takes(i) && weight.algorithm.empty() && !assigned_[i].passed_over.empty())
      weight.skipped = assigned_[i].passed_over;
  }
}

void Compressor::check_any_compressed() const {
  const auto job = std::ranges::find_if(jobs_, [](const Job& one) { return !one.weights.empty(); });
  if (job != jobs_.end() && std::ranges::count(is_compressed_, true) == 0) {
    const WeightReport& first = report_[job->weights.front()->name];
    fail("nothing was compressed; '{}', for one, was skipped: {}", first.name, first.skipped);
  }
}

}  // namespace torchsmash
