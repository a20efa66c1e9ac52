#include "torchsmash/pipeline/safeguards.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "kernels/cpu/kernel_set.h"
#include "torchsmash/base/text.h"
#include "torchsmash/model/fixed_numbers.h"

namespace torchsmash {
namespace {

bool is_tiny(int64_t elements, int64_t in_model) {
  return elements <= 64 || (elements < 1024 && 100 * elements < in_model);
}

/// A checkpoint's tensors have names alone.
bool is_trained(const Layer& layer) {
  return layer.holders.empty() ? layer.name().ends_with("weight") : layer.tensor().requires_grad();
}

/// Sound, which one-dimensional convolutions read, varies too much in loudness for static ranges.
bool convolves_images(const Layer& layer) {
  return layer.usage.role == Role::kConvolution && layer.tensor().dim() >= 4;
}

/// Pixels have one range in all their channels.
bool reads_pixels(const WeightRows& weight, const Usage& usage) {
  return weight.shape.size() >= 4 && weight.channels() * std::max<int64_t>(1, usage.groups) <= 3;
}

/// A patch embedding responds to slight differences between pixels, which rounding loses. One with
/// large patches takes little of the model's time, and one with small patches is as fast in float.
/// Neither holds for the 7 x 7 stem of a ResNet.
bool embeds_patches(const WeightRows& weight, const Usage& usage) {
  constexpr int64_t kMostSmallColumns = 64;
  constexpr int64_t kLeastLargeColumns = 192;
  return reads_pixels(weight, usage) &&
         (weight.columns() <= kMostSmallColumns || weight.columns() >= kLeastLargeColumns) &&
         (weight.channels() == 3 || usage.reads_raw_input);
}

/// Returns scales for the input channels if their weights differ in magnitude by more than
/// `spread`, as they do after a scaler was folded in. A channel's magnitude is its maximum over the
/// rows, relative to each row's largest weight, so one outlier cannot squeeze its column in other
/// rows.
at::Tensor uneven_channels(const WeightRows& weight, double spread) {
  at::Tensor sizes = at::zeros({weight.channels()}, at::kFloat);
  weight.for_each_row_block(1, [&](int64_t, const at::Tensor& block) {
    constexpr int64_t kElementsInCache = 1 << 18;
    for (const at::Tensor& rows : block.split(kElementsInCache / weight.columns() + 1)) {
      const at::Tensor shares = rows.to(at::kFloat).abs().contiguous();
      shares.div_(shares.amax(1, /*keepdim=*/true).clamp_min_(1e-30));
      sizes = at::maximum(sizes, shares.view({-1, weight.channels()}).amax(0));
    }
  });
  // Weight decay leaves dead channels with values that no scale of inputs would explain.
  constexpr double kDead = 1e-7;
  const at::Tensor is_live = sizes.gt(kDead);
  const at::Tensor live = sizes.masked_select(is_live);
  if (live.numel() == 0 || live.min().item<double>() > 1 / spread) return {};
  return at::where(is_live, sizes / live.min().sqrt(), 1);
}

Safeguard depthwise_safeguard(const WeightRows& weight) {
  if (weight.columns() > kernels::kMaxTaps)
    return {.precision = Precision::kEightBits,
            .reason = "8 bits, as a depthwise weight is sensitive"};
  return {.precision = Precision::kHalf,
          .reason = "16 bits, as a depthwise weight is small and sensitive"};
}

bool may_be_static(const Layer& layer, const WeightRows& weight) {
  const Usage& usage = layer.usage;
  return convolves_images(layer) && (usage.fusable || usage.may_be_grouped()) &&
         (!usage.reads_raw_input || reads_pixels(weight, usage));
}

}  // namespace

void add_safeguards(std::vector<Layer>& layers, const std::vector<WeightRows>& weights,
                    DataKind data) {
  const bool calibrates = data != DataKind::kNone;
  int64_t in_model = 0;
  int64_t in_images = 0;
  int64_t largest = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    const WeightRows& weight = weights[i];
    if (!weight.read) continue;
    if (convolves_images(layers[i])) in_images += weight.elements();
    in_model += weight.elements();
    largest = std::max(largest, weight.elements());
  }
  // A language model's layers read norms, and GGUF has no place for scales of their inputs.
  const bool has_head =
      std::ranges::any_of(layers, [](const Layer& layer) { return layer.usage.head != Head::kNo; });
  const double spread = has_head ? 1024 : 16;
  const bool is_calibrated_cnn = data == DataKind::kVaried && 2 * in_images > in_model;
  for (size_t i = 0; i < layers.size(); ++i) {
    const WeightRows& weight = weights[i];
    if (!weight.read) continue;
    const Usage& usage = layers[i].usage;
    Safeguard& safeguard = layers[i].safeguard;
    const at::Tensor first_rows = weight.read(0, std::min(weight.rows(), weight.rows_at_once));
    if (is_tiny(weight.elements(), in_model) && !is_tiny(largest, in_model)) {
      safeguard = {.precision = Precision::kExact, .reason = "too small to be worth rounding"};
    } else if (usage.is_stack && calibrates) {
      safeguard = {.precision = Precision::kEightBits,
                   .reason = "8 bits, as no data calibrates a stack of matrices"};
    } else if (!looks_fixed(first_rows, is_trained(layers[i]))) {
      // Few rows say little about the size of a column.
      constexpr int64_t kMinValues = 16;
      if (usage.role != Role::kEmbedding && !usage.may_be_grouped() && !usage.is_stack &&
          (usage.reads_raw_input || weight.elements() / weight.channels() >= kMinValues))
        safeguard.channel_scales = uneven_channels(weight, spread);
      if (safeguard.channel_scales.defined()) safeguard.reason = kEvenedOut;
      if (calibrates && is_depthwise_layer(usage, weight)) {
        safeguard = depthwise_safeguard(weight);
      } else if (is_calibrated_cnn && may_be_static(layers[i], weight)) {
        // Without VNNI, narrower levels let more products be summed in 16 bits.
        safeguard.static_bits = 6;
      }
      const bool is_raw = usage.reads_raw_input && !reads_pixels(weight, usage);
      if (!calibrates && (is_raw || embeds_patches(weight, usage))) {
        safeguard.precision = Precision::kFloatActivations;
        append(safeguard.reason, is_raw ? "float activations, as it reads raw inputs or a spectrum"
                                        : "float activations, as it reads patches of pixels");
      }
    } else if (!is_large_embedding(weight.elements(), usage)) {
      safeguard = {.precision = Precision::kExact, .reason = kFixedNumbers};
    } else if (calibrates) {
      safeguard = {.precision = Precision::kEightBits, .reason = "8 bits, as it is a fixed table"};
    }
  }
}

}  // namespace torchsmash
