#include "torchsmash/pipeline/weight_encoder.h"

#include "torchsmash/algorithms/common/channel_scales.h"
#include "torchsmash/algorithms/common/code_writer.h"
#include "torchsmash/algorithms/common/trellis_writer.h"
#include "torchsmash/base/text.h"
#include "torchsmash/pipeline/relative_error.h"
#include "torchsmash/pipeline/safeguards.h"
#include "torchsmash/pipeline/weight_report.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/sparse_encoding.h"
#include "torchsmash/weights/format/stored_rows.h"
#include "torchsmash/weights/format/trellis.h"
#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {
namespace {

/// A bitmask of the elements that are not zero, and that the pruner, if there is one, keeps.
at::Tensor find_kept(const WeightRows& weight, Pruner* pruner) {
  at::Tensor kept = at::empty({weight.rows(), packed_bytes(weight.columns(), 1)}, at::kByte);
  const int64_t multiple = pruner == nullptr ? 1 : pruner->row_multiple();
  weight.for_each_row_block(multiple, [&](int64_t first, const at::Tensor& values) {
    const at::Tensor flags = values.to(at::kBool);
    if (pruner != nullptr) flags.logical_and_(pruner->keep(weight, first, values));
    kept.narrow(0, first, values.size(0)).copy_(to_bitmask(flags));
  });
  return kept;
}

/// Encodes a weight whose algorithms have not chosen its values themselves.
CompressedWeight plain_values(WeightWork& work) {
  if (work.quantization) {
    return work.importance.defined()
               ? quantize_with_clipping(work.matrix(), work.quantization->format, work.importance)
               : quantize_rtn(work.matrix(), work.quantization->format);
  }
  if (work.original.scalar_type() == at::kDouble) append(work.remark, "rounded to f32");
  const at::Tensor matrix = work.matrix();
  const at::Tensor own = matrix.to(work.original.scalar_type());
  // What error feedback has made larger may no longer fit f16.
  return float_weight(!work.repaired.defined() || own.isfinite().all().item<bool>() ? own : matrix);
}

// An error in the output layer reaches the logits undamped, and its inputs have huge outliers: at
// 4 bits it multiplies GPT-2's perplexity many times over.
void choose_quantization(const WeightSlot& slot, WeightWork& work) {
  const Layer& layer = slot.layer;
  const Job* job = slot.quantizer();
  if (job == nullptr || job->algorithm->quantization == nullptr) return;
  const Quantization asked = job->algorithm->quantization(job->options);
  Quantization& quantization = work.quantization.emplace(asked);
  const bool is_named = job->given.contains("head_bits");
  const bool is_default =
      layer.usage.head == Head::kNamed && !job->has_include && !is_ggml(asked.format.grid);
  if (layer.usage.head == Head::kNo || (!is_named && !is_default)) return;
  QuantScheme& format = quantization.format;
  format.bits = asked.head_bits;
  const bool grid_has_the_bits = format.grid == Grid::kZeroPoint || format.grid == Grid::kOffset ||
                                 (format.grid == Grid::kTrellis && format.bits <= kMaxTrellisBits);
  if (format.bits != asked.format.bits && !grid_has_the_bits) format.grid = Grid::kSymmetric;
  quantization.activations = Activations::kFloat;
  if (!is_named && quantization != asked)
    append(work.advice, "kept finer, as the output layer; `include` overrides that");
}

/// In a CNN, weight decay leaves small columns whose inputs are not large. Their scales would
/// shrink those to nearly nothing, and make the Hessian singular. Only a static range makes it safe
/// to trust the data on that, as it clips an input that turns out large after all.
at::Tensor needed_scales(const Layer& layer, const LayerInputs* inputs) {
  const at::Tensor& scales = layer.safeguard.channel_scales;
  if (layer.safeguard.static_bits == 0 || layer.usage.reads_raw_input || inputs == nullptr ||
      inputs->patches() < kMinStaticPatches)
    return scales;
  constexpr double kMaxShortfall = 4;  // Of a channel's scaled peak, against the typical one.
  const at::Tensor peaks = by_channel(inputs->moments().peak, scales.numel()).amax(0);
  const at::Tensor seen = peaks.masked_fill(peaks.le(0), NAN);
  const at::Tensor least =
      ((seen * scales).nanmedian() / seen / kMaxShortfall).clamp_max(scales.max());
  return at::fmax(scales, least);
}

bool has_trellis(const WeightWork& work) {
  return work.quantization && work.quantization->format.grid == Grid::kTrellis;
}

CompressedWeight any_codes(const WeightWork& work) {
  const QuantScheme& format = work.quantization->format;
  const at::Tensor matrix = work.matrix();
  return has_trellis(work) ? TrellisWriter(matrix.to(at::kFloat).contiguous(), format).finish()
                           : quantize_rtn(matrix, format);
}

}  // namespace

std::optional<double> expected_bits(const WeightSlot& slot) {
  const WeightRows& rows = slot.rows;
  WeightWork work;
  choose_quantization(slot, work);
  if (!work.quantization) return std::nullopt;
  const auto bytes_of = [&](int64_t count) {
    return quantize_rtn(at::ones({count, rows.columns()}, at::kFloat), work.quantization->format)
        .bytes();
  };
  return 8 * static_cast<double>(bytes_of(2) - bytes_of(1)) / static_cast<double>(rows.columns());
}

WeightEncoder::WeightEncoder(const WeightSlot& slot, const LayerInputs* inputs,
                             const InputTransform* shared)
    : slot_(slot), rows_(slot.rows), inputs_(inputs), shared_(shared) {
  const Job* pruning = slot.at(Stage::kPrune);
  const at::Tensor kept = find_kept(rows_, pruning == nullptr ? nullptr : pruning->pruner.get());
  // So many zeros are no accident, but were pruned and baked in.
  const bool has_many =
      100 * (rows_.elements() - count_bits(kept, rows_.columns())) >= rows_.elements();
  const bool has_only_factors =
      slot.quantizer() != nullptr && slot.quantizer() == slot.at(Stage::kFactor);
  if (pruning != nullptr || (!has_only_factors && (rows_.is_pruned || has_many))) kept_ = kept;
}

WeightWork WeightEncoder::start(const at::Tensor& values, int64_t first, bool quantizes) const {
  const auto needs_reference = [](const Job* job) { return job->needs == Needs::kReference; };
  WeightWork work{.original = values,
                  .channels = rows_.channels(),
                  .is_looked_up = slot_.layer.usage.role == Role::kEmbedding,
                  .will_be_pruned = kept_.defined(),
                  .corrects_drift = std::ranges::any_of(slot_.jobs, needs_reference)};
  if (kept_.defined())
    work.kept = from_bitmask(kept_.narrow(0, first, values.size(0)), rows_.columns());
  if (inputs_ != nullptr) {
    work.inputs = *inputs_;
    if (inputs_->has_dropped_samples()) work.remark = "inputs with NaN or infinity were left out";
  }
  if (!quantizes) return work;
  choose_quantization(slot_, work);
  if (work.will_be_pruned && has_trellis(work)) {
    work.quantization->format.grid = Grid::kSymmetric;
    append(work.remark, "it has plain codes, as a trellis would fill in its zeros");
  }
  constexpr int64_t kMinTrellisRows = 8;  // The first rows of a run have few levels to choose from.
  if (rows_.rows() < kMinTrellisRows && has_trellis(work)) {
    work.quantization->format.grid = Grid::kSymmetric;
    append(work.advice, "it has plain codes, which are better for so few rows");
  }
  const Safeguard& safeguard = slot_.layer.safeguard;
  if (shared_ != nullptr) {
    work.transform.scales = shared_->scales;
    work.shared_range = shared_->range;
  } else if (safeguard.channel_scales.defined()) {
    work.scale_inputs(needed_scales(slot_.layer, inputs_));
  }
  if (work.quantization && safeguard.precision == Precision::kFloatActivations)
    work.quantization->activations = Activations::kFloat;
  return work;
}

void WeightEncoder::apply_jobs(WeightWork& work, bool quantizes) const {
  for (const Job* job : slot_.jobs) {
    const Stage stage = job->algorithm->stage;
    if (job->algorithm->apply == nullptr || (!quantizes && stage > Stage::kPrune)) continue;
    if (stage == Stage::kScale && shared_ != nullptr) continue;
    if (stage == Stage::kQuantize && work.quantization && rows_.is_only_sized)
      work.weight = any_codes(work);
    // A pruner with error feedback has already quantized in its sweep.
    if (stage == Stage::kQuantize && work.weight) continue;
    const bool corrects = stage == Stage::kFactor && (work.quantization || work.kept.defined());
    if ((stage == Stage::kRange || corrects) && !work.weight) work.weight = plain_values(work);
    work.collected = job->collected.empty() ? at::Tensor() : job->collected[slot_.index];
    job->algorithm->apply(work, job->options);
    if ((stage == Stage::kQuantize || stage == Stage::kFactor) && !work.weight) return;
  }
  if (!work.weight) work.weight = plain_values(work);
  work.transform.store_in(*work.weight);
  work.weight->output_bias = work.output_bias;
  if (!work.quantization) return;
  const bool multiplies_floats =
      work.transform.range.bits == 0 && has_narrow_groups(rows_.shape, slot_.layer.usage.groups);
  work.weight->activations =
      multiplies_floats ? Activations::kFloat : work.quantization->activations;
  if (is_ggml(work.quantization->format.grid) && work.weight->scales.scalar_type() != at::kHalf)
    append(work.remark, "has f32 scales, since they are too large for f16");
}

Attempt WeightEncoder::encode_rows(bool quantizes, const WeightSink& sink) const {
  Attempt attempt{.report = slot_.report};
  const bool takes_all_rows = std::ranges::any_of(
      slot_.jobs, [](const Job* job) { return job->algorithm->takes_all_rows; });
  WeightWork asked;
  choose_quantization(slot_, asked);
  const int64_t multiple = has_trellis(asked) ? kernels::kTrellisRows : 1;
  at::Tensor kept = kept_;
  Encoding encoding;
  int64_t bytes = 0;
  int64_t resident_bytes = 0;
  RelativeError error;
  bool is_unrotated_trellis = false;
  rows_.for_each_row_block(
      takes_all_rows ? rows_.rows() : multiple, [&](int64_t first, const at::Tensor& values) {
        if (attempt.failed) return;
        WeightWork work = start(values, first, quantizes);
        apply_jobs(work, quantizes);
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
        is_unrotated_trellis = has_trellis(work) && piece.rotation == 0;
        if (sink) return sink(slot_, first, piece);
        attempt.weight = std::move(piece);
      });
  attempt.report.error = error.value();
  // On normal values, the relative error is about 1.15 / 2^bits.
  if (is_unrotated_trellis && !rows_.is_only_sized && error.value() > std::ldexp(3, -attempt.bits))
    append(attempt.remark, "its outliers do not suit a trellis; use hadamard or plain codes");
  attempt.report.zeros.reset();
  if (kept.defined() &&
      (attempt.is_sparse || rows_.is_pruned || slot_.at(Stage::kPrune) != nullptr))
    attempt.report.zeros = rows_.elements() - count_bits(kept, rows_.columns());
  return attempt;
}

}  // namespace torchsmash
