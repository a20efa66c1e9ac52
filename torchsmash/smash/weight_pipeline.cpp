#include "torchsmash/smash/weight_pipeline.h"

#include "torchsmash/algorithms/code_writer.h"
#include "torchsmash/io/text.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/smash/relative_error.h"
#include "torchsmash/weights/bitmask.h"
#include "torchsmash/weights/codes.h"
#include "torchsmash/weights/matrix.h"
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

/// For a weight whose algorithms have chosen no values themselves.
CompressedWeight plain_values(WeightWork& work) {
  if (work.rounding) {
    return work.importance.defined()
               ? round_with_clipping(work.matrix(), work.rounding->format, work.importance)
               : round_plainly(work.matrix(), work.rounding->format);
  }
  if (work.original.scalar_type() == at::kDouble) append(work.remark, "rounded to f32");
  const at::Tensor matrix = work.matrix();
  const at::Tensor own = matrix.to(work.original.scalar_type());
  // What error feedback has made larger may no longer fit f16.
  return float_weight(!work.repaired.defined() || own.isfinite().all().item<bool>() ? own : matrix);
}

// An error in the output layer reaches the logits undamped, and its inputs have huge outliers: at
// 4 bits it multiplies GPT-2's perplexity many times over.
void choose_rounding(const Layer& layer, const Assignment& assigned, WeightWork& work) {
  const Job* job = assigned.quantizer();
  if (job == nullptr || job->algorithm->rounding == nullptr) return;
  const Rounding asked = job->algorithm->rounding(job->options);
  Rounding& rounding = work.rounding.emplace(asked);
  const bool is_named = job->given.contains("head_bits");
  const bool is_default =
      layer.usage.head == Head::kNamed && !job->has_include && !is_ggml(asked.format.grid);
  if (layer.usage.head == Head::kNo || (!is_named && !is_default)) return;
  CodeFormat& format = rounding.format;
  format.bits = job->options.at("head_bits").get<int>();
  if (format.bits != asked.format.bits && format.grid != Grid::kZeroPoint &&
      format.grid != Grid::kOffset)
    format.grid = Grid::kSymmetric;
  rounding.activations = Activations::kFloat;
  if (!is_named && rounding != asked)
    append(work.advice, "kept finer, as the output layer; `include` overrides that");
}

}  // namespace

std::optional<double> planned_bits(const Layer& layer, const WeightRows& rows,
                                   const Assignment& assigned) {
  WeightWork work;
  choose_rounding(layer, assigned, work);
  if (!work.rounding) return std::nullopt;
  const auto bytes_of = [&](int64_t count) {
    return round_plainly(at::ones({count, rows.columns()}, at::kFloat), work.rounding->format)
        .bytes();
  };
  return 8 * static_cast<double>(bytes_of(2) - bytes_of(1)) / static_cast<double>(rows.columns());
}

WeightPipeline::WeightPipeline(size_t index, const Layer& layer, const WeightRows& rows,
                               const Assignment& assigned, const LayerInputs* inputs)
    : index_(index), layer_(layer), rows_(rows), assigned_(assigned), inputs_(inputs) {
  const Job* pruning = assigned.at(Stage::kPrune);
  const at::Tensor kept = find_kept(rows, pruning == nullptr ? nullptr : pruning->pruner.get());
  // So many zeros are no accident, but were pruned and baked in.
  const bool has_many =
      100 * (rows.elements() - count_bits(kept, rows.columns())) >= rows.elements();
  const bool has_only_factors =
      assigned.quantizer() != nullptr && assigned.quantizer() == assigned.at(Stage::kFactor);
  if (pruning != nullptr || (!has_only_factors && (rows.is_pruned || has_many))) kept_ = kept;
}

WeightWork WeightPipeline::start(const at::Tensor& values, int64_t first, bool quantizes) const {
  const auto needs_reference = [](const Job* job) { return job->needs() == Needs::kReference; };
  WeightWork work{.original = values,
                  .channels = rows_.channels(),
                  .is_looked_up = layer_.usage.role == Role::kEmbedding,
                  .will_be_pruned = kept_.defined(),
                  .corrects_drift = std::ranges::any_of(assigned_.jobs, needs_reference)};
  if (kept_.defined())
    work.kept = from_bitmask(kept_.narrow(0, first, values.size(0)), rows_.columns());
  if (inputs_ != nullptr) {
    work.inputs = *inputs_;
    if (inputs_->has_dropped_samples()) work.remark = "inputs with NaN or infinity were left out";
  }
  if (!quantizes) return work;
  choose_rounding(layer_, assigned_, work);
  const Safeguard& safeguard = layer_.safeguard;
  if (safeguard.channel_scales.defined()) work.scale_inputs(safeguard.channel_scales);
  if (work.rounding && safeguard.precision == Precision::kFloatActivations)
    work.rounding->activations = Activations::kFloat;
  return work;
}

void WeightPipeline::run(WeightWork& work, bool quantizes) const {
  for (const Job* job : assigned_.jobs) {
    const Stage stage = job->algorithm->stage;
    if (job->algorithm->apply == nullptr || (!quantizes && stage > Stage::kPrune)) continue;
    // A pruner with error feedback has rounded as it went.
    if (stage == Stage::kQuantize && work.weight) continue;
    const bool corrects = stage == Stage::kFactor && (work.rounding || work.kept.defined());
    if ((stage == Stage::kRange || corrects) && !work.weight) work.weight = plain_values(work);
    work.collected = job->collected.empty() ? at::Tensor() : job->collected[index_];
    job->algorithm->apply(work, job->options);
    if ((stage == Stage::kQuantize || stage == Stage::kFactor) && !work.weight) return;
  }
  if (!work.weight) work.weight = plain_values(work);
  work.transform.store_in(*work.weight);
  work.weight->output_bias = work.output_bias;
  if (!work.rounding) return;
  work.weight->activations = work.rounding->activations;
  if (is_ggml(work.rounding->format.grid) && work.weight->scales.scalar_type() != at::kHalf)
    append(work.remark, "has f32 scales, since they are too large for f16");
}

WeightPipeline::Attempt WeightPipeline::store(const WeightReport& before, bool quantizes,
                                              const Sink& sink) const {
  Attempt attempt{.report = before};
  at::Tensor kept = kept_;
  Encoding encoding;
  int64_t bytes = 0;
  int64_t resident_bytes = 0;
  RelativeError error;
  rows_.for_each_stretch(1, [&](int64_t first, const at::Tensor& values) {
    if (attempt.failed) return;
    WeightWork work = start(values, first, quantizes);
    run(work, quantizes);
    if (!work.remark.empty()) attempt.remark = work.remark;
    attempt.advice = work.advice;
    attempt.failed = !work.weight;
    if (attempt.failed) return;
    const bool is_whole = values.size(0) == rows_.rows();
    CompressedWeight piece = *std::move(work.weight);
    if (kept.defined()) {
      if (is_whole) kept = to_bitmask(work.kept);
      if (first == 0) encoding = smallest_encoding(piece, kept, Zeros::kPruned);
      piece = encode(std::move(piece), kept.narrow(0, first, values.size(0)), encoding);
    }
    // A piece keeps the weight's other axes, which say what its input channels are.
    piece.shape = rows_.shape;
    piece.axes = rows_.axes;
    piece.shape[piece.axes[0]] = values.size(0);
    describe(piece, attempt.report);
    error.add(to_matrix(piece.dequantize(), piece.axes), values);
    if (first > 0 && piece.input_scales.defined()) {  // They are stored once.
      attempt.report.bytes -= static_cast<int64_t>(piece.input_scales.nbytes());
      attempt.report.resident_bytes -= 2 * static_cast<int64_t>(piece.input_scales.nbytes());
    }
    attempt.report.bytes = bytes += attempt.report.bytes;
    attempt.report.resident_bytes = resident_bytes += attempt.report.resident_bytes;
    attempt.is_sparse = is_sparse(piece);
    attempt.is_linear = work.transform.is_linear() && !work.output_bias.defined();
    attempt.bits = piece.bits;
    sink(first, piece);
  });
  attempt.report.error = error.value();
  attempt.report.zeros.reset();
  if (kept.defined() &&
      (attempt.is_sparse || rows_.is_pruned || assigned_.at(Stage::kPrune) != nullptr))
    attempt.report.zeros = rows_.elements() - count_bits(kept, rows_.columns());
  return attempt;
}

}  // namespace torchsmash
