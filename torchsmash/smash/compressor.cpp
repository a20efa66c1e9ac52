#include "torchsmash/smash/compressor.h"

#include <algorithm>

#include "torchsmash/fail.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/smash/algorithm_table.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/weights/bitmask.h"
#include "torchsmash/weights/codes.h"
#include "torchsmash/weights/sparse_encoding.h"
#include "torchsmash/weights/stored_rows.h"

namespace torchsmash {
namespace {

/// A bitmask of the elements that are not zero, and that the pruner, if there is one, keeps.
at::Tensor find_kept(const WeightRows& weight, Pruner* pruner) {
  at::Tensor kept = at::empty({weight.rows(), packed_bytes(weight.columns(), 1)}, at::kByte);
  const int64_t multiple = pruner == nullptr ? 1 : pruner->row_multiple();
  weight.for_each_stretch(multiple, [&](int64_t first, const at::Tensor& values) {
    const at::Tensor flags = values.to(at::kBool);
    if (pruner != nullptr) flags.logical_and_(pruner->keep(weight, first, values));
    kept.narrow(0, first, values.size(0)).copy_(to_bitmask(flags));
  });
  return kept;
}

/// One way to store a weight, and the report of it.
struct Attempt {
  WeightReport report;
  std::string remark;
  std::string advice;
  bool failed = false;  ///< `remark` says why.
  bool is_sparse = false;
  int bits = 0;
};

/// The kept elements of a weight, which can be stored with values of any kind.
struct KeptWeight {
  const WeightRows& weight;
  at::Tensor kept;
  Zeros zeros;

  Attempt store(const WeightReport& before,
                const std::function<Outcome(const at::Tensor&)>& quantize,
                const std::function<void(int64_t, const CompressedWeight&)>& sink) const {
    Attempt attempt{.report = before};
    attempt.report.zeros = weight.elements() - count_bits(kept, weight.columns());
    Encoding encoding;
    int64_t bytes = 0;
    int64_t resident_bytes = 0;
    weight.for_each_stretch(1, [&](int64_t first, at::Tensor values) {
      if (attempt.failed) return;
      const at::Tensor kept_rows = kept.narrow(0, first, values.size(0));
      if (zeros == Zeros::kPruned)
        values = at::where(from_bitmask(kept_rows, weight.columns()), values, 0);
      Outcome outcome = quantize(values);
      attempt.failed = !outcome.weight;
      if (!outcome.remark.empty()) attempt.remark = outcome.remark;
      if (attempt.failed) return;
      attempt.advice = outcome.advice;
      // So many zeros are no accident, but were pruned and baked in.
      const bool has_many = 100 * *attempt.report.zeros >= weight.elements();
      if (first == 0)
        encoding = smallest_encoding(*outcome.weight, kept, has_many ? Zeros::kPruned : zeros);
      CompressedWeight piece = encode(*std::move(outcome.weight), kept_rows, encoding);
      if (values.size(0) == weight.rows()) {
        piece.shape = weight.shape;
        piece.axes = weight.axes;
      }
      describe(piece, attempt.report);
      attempt.report.bytes = bytes += attempt.report.bytes;
      attempt.report.resident_bytes = resident_bytes += attempt.report.resident_bytes;
      attempt.is_sparse = is_sparse(piece);
      attempt.bits = piece.bits;
      sink(first, piece);
    });
    if (zeros == Zeros::kIncidental && !attempt.is_sparse) attempt.report.zeros.reset();
    return attempt;
  }
};

Outcome keep_floats(const at::Tensor& matrix) {
  return {float_weight(matrix), matrix.scalar_type() == at::kDouble ? "rounded to f32" : ""};
}

}  // namespace

SmashConfig with_default_algorithm(SmashConfig config) {
  if (config.steps().empty()) config.add("rtn", {{"bits", 8}});
  return config;
}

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
                       const std::vector<WeightRows>& weights)
    : layers_(layers),
      weights_(weights),
      strict_(config.strict()),
      pruners_(layers.size()),
      quantizers_(layers.size()) {
  for (const SmashConfig::Step& step : config.steps()) {
    if (find_algorithm(step.algorithm).rewrite == nullptr) add_job(config, step);
  }
}

void Compressor::add_job(const SmashConfig& config, const SmashConfig::Step& step) {
  Job& job = *jobs_.emplace_back(std::make_unique<Job>());
  job.algorithm = &find_algorithm(step.algorithm);
  job.options = complete_options(*job.algorithm, step.options);
  const TargetModules targets = parse_targets(job.options.at("target_modules"));
  job.has_include = !targets.include.empty() || !config.target_modules().include.empty();
  const std::vector<bool> allowed = select(layers_, config.target_modules());
  const std::vector<bool> chosen = select(layers_, targets);
  const bool prunes = job.algorithm->make_pruner != nullptr;
  std::vector<Job*>& taken_by = prunes ? pruners_ : quantizers_;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!allowed[i] || !chosen[i] || !weights_[i].read) continue;
    if (taken_by[i] != nullptr) {
      fail("{} and {} would both {} '{}'; give them target_modules that do not overlap",
           taken_by[i]->algorithm->name, job.algorithm->name, prunes ? "prune" : "compress",
           layers_[i].name());
    }
    taken_by[i] = &job;
    job.weights.push_back(&weights_[i]);
  }
  if (job.weights.empty()) {
    fail(
        "{} has nothing to compress: it is given no unquantized linear, convolution, embedding, "
        "attention or recurrent weight",
        job.algorithm->name);
  }
}

std::string Compressor::algorithms_of(size_t index) const {
  std::vector<std::string> names;
  for (const Job* job : {pruners_[index], quantizers_[index]}) {
    if (job != nullptr) names.push_back(job->algorithm->name);
  }
  return fmt::format("{}", fmt::join(names, "+"));
}

bool Compressor::compress(size_t index, WeightReport& weight, const Sink& sink) const {
  const Job* pruner = pruners_[index];
  const Job* quantizer = quantizers_[index];
  const WeightRows& rows = weights_[index];
  const Usage& usage = layers_[index].usage;
  const KeptWeight kept{rows, find_kept(rows, pruner == nullptr ? nullptr : pruner->pruner.get()),
                        pruner != nullptr || rows.is_pruned ? Zeros::kPruned : Zeros::kIncidental};
  const auto to_sink = std::bind_front(sink, index);
  Attempt attempt;
  std::string applied = algorithms_of(index);
  if (quantizer != nullptr) {
    const bool is_default_head =
        !quantizer->has_include && !usage.is_head && is_named_as_head(layers_[index]);
    const auto quantize = [&](const at::Tensor& matrix) {
      return quantizer->algorithm->compress({matrix, is_default_head}, quantizer->options);
    };
    attempt = kept.store(weight, quantize, to_sink);
    if (!attempt.failed && attempt.report.bytes >= weight.bytes) {
      attempt.failed = true;
      attempt.remark =
          fmt::format("{} would be no smaller than {}", attempt.report.format, weight.format);
    }
  }
  if (pruner != nullptr && (quantizer == nullptr || attempt.failed)) {
    const std::string reason = attempt.remark;
    attempt = kept.store(weight, keep_floats, to_sink);
    append(attempt.remark, reason);
    if (!attempt.is_sparse) attempt.advice = "it has too few zeros to get smaller";
    applied = pruner->algorithm->name;
  }
  std::string remark = attempt.failed ? "" : usage.remark;
  append(remark, attempt.remark);
  if (strict_ && !remark.empty()) fail("{}, which strict does not allow", remark);
  if (attempt.failed) {
    weight.skipped = remark;
    return false;
  }
  weight = std::move(attempt.report);
  weight.algorithm += (weight.algorithm.empty() ? "" : "+") + applied;
  weight.skipped.clear();
  weight.remark = remark;
  append(weight.remark, attempt.advice);
  if (pruner != nullptr && weight.zeros == weight.elements())
    append(weight.remark, "nothing is left of it");
  if (usage.is_head && attempt.bits < 8) append(weight.remark, kHeadAdvice);
  if (!usage.fusable) weight.kernel = kDenseKernel;
  return true;
}

std::vector<bool> Compressor::run(SmashReport& report, const Sink& sink,
                                  const ProgressCallback& progress) {
  for (const auto& job : jobs_) {
    if (job->algorithm->make_pruner == nullptr) continue;
    job->pruner = job->algorithm->make_pruner(job->weights, job->options, progress);
  }
  Progress done{.stage = "Compressing"};
  for (size_t i = 0; i < weights_.size(); ++i) done.total += takes(i) ? weights_[i].elements() : 0;
  // Where a pruner runs, the sparsity should be its own, and not that of some table's unused rows.
  const bool prunes = std::ranges::count(pruners_, nullptr) < std::ssize(pruners_);
  std::vector<bool> compressed(weights_.size());
  for (size_t i = 0; i < weights_.size(); ++i) {
    WeightReport& weight = report.weights[i];
    const bool counts_zeros =
        !prunes || pruners_[i] != nullptr || (weight.zeros && !weight.algorithm.empty());
    if (!counts_zeros) weight.zeros.reset();
    if (!takes(i)) continue;
    if (progress) progress(done);
    try {
      compressed[i] = compress(i, weight, sink);
      if (weight.remark.find(kHeadAdvice) != std::string::npos) {
        report.warnings.push_back(
            fmt::format("'{}' gives the logits, and {}; measure that, or give it 8 bits",
                        weight.name, kHeadAdvice));
      }
      if (!counts_zeros) weight.zeros.reset();
    } catch (const Error& error) {
      throw Error(error.kind(), fmt::format("{} cannot compress '{}': {}", algorithms_of(i),
                                            weights_[i].name, error.what()));
    }
    done.done += weights_[i].elements();
  }
  if (progress) progress(done);
  if (!jobs_.empty() && std::ranges::count(compressed, true) == 0) {
    const WeightReport& first = report[jobs_.front()->weights.front()->name];
    fail("nothing was compressed; '{}', for one, was skipped: {}", first.name, first.skipped);
  }
  return compressed;
}

}  // namespace torchsmash
