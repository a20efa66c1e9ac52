#include "torchsmash/pipeline/pipeline.h"

#include <ATen/ATen.h>

#include <limits>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/report_text.h"

namespace torchsmash {
namespace {

std::string algorithms_of(const WeightSlot& slot, bool quantizes) {
  std::vector<std::string> names;
  for (const Job* job : slot.jobs) {
    if (quantizes || job->algorithm->stage <= Stage::kPrune) names.push_back(job->algorithm->name);
  }
  return fmt::format("{}", fmt::join(names, "+"));
}

/// Uses the quantizer if that makes the weight smaller, and otherwise only the algorithms that work
/// without it.
Attempt best_attempt(const WeightSlot& slot, const LayerInputs* inputs,
                     const InputTransform* shared, const WeightSink& sink) {
  const WeightReport& before = slot.report;
  const WeightEncoder encoder(slot, inputs, shared);
  const auto attempt_with = [&](bool quantizes) {
    Attempt attempt = encoder.encode_rows(quantizes, sink);
    attempt.report.algorithm +=
        (before.algorithm.empty() ? "" : "+") + algorithms_of(slot, quantizes);
    return attempt;
  };
  std::string reason;
  if (slot.quantizer() != nullptr) {
    Attempt attempt = attempt_with(true);
    if (!attempt.failed && attempt.report.bytes >= before.bytes) {
      attempt.failed = true;
      attempt.remark =
          fmt::format("{} would be no smaller than {}", attempt.report.format, before.format);
    }
    if (!attempt.failed || algorithms_of(slot, false).empty()) return attempt;
    reason = attempt.remark;
  }
  Attempt attempt = attempt_with(false);
  append(attempt.remark, reason);
  if (slot.at(Stage::kPrune) == nullptr) {
    attempt.failed = attempt.is_linear;  // It got no threshold.
  } else if (!attempt.is_sparse) {
    attempt.advice = "it has too few zeros to get smaller";
  }
  return attempt;
}

}  // namespace

void check_values(const std::string& name, const at::Tensor& values, bool must_be_finite) {
  if (values.numel() == 0) return;
  const auto [least, most] = values.aminmax();
  const double peak = std::abs(at::maximum(-least, most).item<double>());
  if (std::isnan(peak)) fail("'{}' holds NaN, so the model is damaged", name);
  if (must_be_finite && peak > std::numeric_limits<float>::max()) {
    fail("'{}' holds infinity, which cannot be compressed; if it is a mask, exclude it", name);
  }
}

Pipeline::Pipeline(const SmashConfig& config, const std::vector<Layer>& layers,
                   std::vector<WeightRows> rows, SmashReport& report, WeightSink sink,
                   ProgressCallback progress)
    : report_(report),
      sink_(std::move(sink)),
      progress_(std::move(progress)),
      strict_(config.strict()),
      slots_(assign(config, layers, std::move(rows), report, jobs_)) {}

/// Calibration is slow, so the label shows the resulting size from the start.
std::string Pipeline::progress_label() const {
  constexpr const char* kPlain = "Compressing";
  bool calibrates = false;
  double bits = 0;
  for (const WeightSlot& slot : slots_) {
    if (slot.jobs.empty()) continue;
    const std::optional<double> each = expected_bits(slot);
    if (!each || slot.at(Stage::kPrune) != nullptr || slot.at(Stage::kFactor) != nullptr)
      return kPlain;
    calibrates = calibrates || slot.needs() != Needs::kNothing;
    bits += *each * static_cast<double>(slot.rows.elements());
  }
  return calibrates
             ? fmt::format("{} to {:.2f} bits", kPlain, bits / static_cast<double>(done_.total))
             : kPlain;
}

void Pipeline::record(WeightSlot& slot, Attempt attempt) {
  constexpr const char* kHeadAdvice = "an output layer can lose much below 8 bits";
  const Usage& usage = slot.layer.usage;
  WeightReport& weight = slot.report;
  std::string remark = attempt.failed ? "" : usage.remark;
  append(remark, attempt.remark);
  if (strict_ && !remark.empty()) fail("{}, which strict does not allow", remark);
  if (attempt.failed) {
    weight.skipped = remark;
    return;
  }
  slot.is_compressed = true;
  weight = std::move(attempt.report);
  weight.skipped.clear();
  weight.remark = remark;
  append(weight.remark, attempt.advice);
  if (slot.at(Stage::kPrune) != nullptr && weight.zeros == weight.elements())
    append(weight.remark, "nothing is left of it");
  if (!usage.fusable) weight.kernel = kDenseKernel;
  const Job* quantizer = slot.quantizer();
  if (usage.head == Head::kNo || attempt.bits >= 8 || quantizer->given.contains("head_bits"))
    return;
  if (usage.head == Head::kNamed && quantizer->has_include) return;
  append(weight.remark, kHeadAdvice);
  report_.warnings.push_back(fmt::format(
      "'{}' gives the logits, and {}; measure that, or give it 8 bits", weight.name, kHeadAdvice));
}

void Pipeline::compress(size_t index, const LayerInputs& inputs, size_t first_reader,
                        Journal& journal) {
  WeightSlot& slot = slots_[index];
  const auto encode = [&](const InputTransform* shared) {
    return best_attempt(slot, &inputs, shared, nullptr);
  };
  compress_by(slot, [&] {
    Attempt attempt = journal.result_of(
        slot, [&] { return shared_ranges_.best(first_reader, slot, inputs, encode); });
    if (attempt.failed) return attempt;
    sink_(slot, 0, attempt.weight);
    shared_ranges_.offer(first_reader, slot, attempt.weight);
    return attempt;
  });
}

void Pipeline::compress_by(WeightSlot& slot, c10::function_ref<Attempt()> encode) {
  try {
    record(slot, encode());
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{} cannot compress '{}': {}", algorithms_of(slot, true),
                                          slot.rows.name, error.what()));
  }
  done_.done += slot.rows.elements();
  if (progress_) progress_(done_);
}

void Pipeline::compress_without_data() {
  std::map<const Job*, std::vector<const WeightRows*>> to_prune;
  for (const WeightSlot& slot : slots_) {
    if (!slot.jobs.empty()) done_.total += slot.rows.elements();
    if (const Job* job = slot.at(Stage::kPrune)) to_prune[job].push_back(&slot.rows);
  }
  for (Job& job : jobs_) {
    if (job.algorithm->make_pruner != nullptr && to_prune.contains(&job))
      job.pruner = job.algorithm->make_pruner(to_prune[&job], job.options, progress_);
  }
  if (progress_ && !jobs_.empty()) {
    done_.stage = label_ = progress_label();
    progress_(done_);
  }
  for (WeightSlot& slot : slots_) {
    // Where a pruner runs, the sparsity should be its own, and not that of an embedding's unused
    // rows.
    slot.counts_zeros = to_prune.empty() || slot.at(Stage::kPrune) != nullptr ||
                        (slot.report.zeros && !slot.report.algorithm.empty());
    if (!slot.jobs.empty() && slot.needs() == Needs::kNothing)
      compress_by(slot, [&] { return best_attempt(slot, nullptr, nullptr, sink_); });
  }
}

void Pipeline::finish() {
  for (const WeightSlot& slot : slots_) {
    WeightReport& weight = report_.weights[slot.index] = slot.report;
    if (!slot.counts_zeros) weight.zeros.reset();
    if (!slot.jobs.empty() || !slot.passed_over.empty())
      weight.safeguard = slot.layer.safeguard.reason;
    if (slot.jobs.empty() && weight.algorithm.empty() && !slot.passed_over.empty())
      weight.skipped = slot.passed_over;
  }
}

void Pipeline::check_any_compressed() const {
  const auto first =
      std::ranges::find_if(slots_, [](const WeightSlot& slot) { return !slot.jobs.empty(); });
  if (first != slots_.end() && std::ranges::none_of(slots_, &WeightSlot::is_compressed))
    fail("nothing was compressed; '{}', for one, was skipped: {}", first->report.name,
         first->report.skipped);
}

}  // namespace torchsmash
