#include "torchsmash/smash/safeguards.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "torchsmash/io/text.h"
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

/// Pixels have one range in all their channels.
bool reads_pixels(const WeightRows& weight) {
  return weight.shape.size() >= 4 && weight.channels() <= 3;
}

/// Each input channel's largest weight over the median one, if some differ by more than `spread`.
/// Such weights make up for inputs of very different sizes, as after a scaler was folded in.
at::Tensor uneven_channels(const WeightRows& weight, double spread) {
  at::Tensor peaks = at::zeros({weight.channels()}, at::kFloat);
  weight.for_each_stretch(1, [&](int64_t, const at::Tensor& values) {
    const at::Tensor columns = at::maximum(values.amax(0), -values.amin(0)).to(at::kFloat);
    peaks = at::maximum(peaks, columns.view({-1, weight.channels()}).amax(0));
  });
  // Weight decay leaves dead channels with values that no scale of inputs would explain.
  constexpr double kDead = 1e-7;
  const at::Tensor is_live = peaks.gt(kDead * peaks.max());
  if (!is_live.any().item<bool>() || !peaks.isfinite().all().item<bool>()) return {};
  const at::Tensor ratios = at::where(is_live, peaks / peaks.masked_select(is_live).median(), 1);
  return ratios.max().item<double>() > spread || ratios.min().item<double>() < 1 / spread
             ? ratios
             : at::Tensor();
}

}  // namespace

void add_safeguards(std::vector<Layer>& layers, const std::vector<WeightRows>& weights,
                    bool calibrates) {
  int64_t in_model = 0;
  for (const WeightRows& weight : weights) in_model += weight.read ? weight.elements() : 0;
  // A language model's layers read norms, and GGUF has no place for scales of their inputs.
  const bool has_head =
      std::ranges::any_of(layers, [](const Layer& layer) { return layer.usage.head != Head::kNo; });
  const double spread = has_head ? 1024 : 16;
  for (size_t i = 0; i < layers.size(); ++i) {
    const WeightRows& weight = weights[i];
    if (!weight.read) continue;
    const Usage& usage = layers[i].usage;
    Safeguard& safeguard = layers[i].safeguard;
    const at::Tensor first_rows = weight.read(0, std::min(weight.rows(), weight.rows_at_once));
    if (is_tiny(weight.elements(), in_model)) {
      safeguard = {.precision = Precision::kExact, .reason = "too small to be worth rounding"};
    } else if (usage.is_stack && calibrates) {
      safeguard = {.precision = Precision::kEightBits, .reason = "8 bits, as no data calibrates a stack of matrices"};
    } else if (!looks_fixed(first_rows, is_trained(layers[i]))) {
      // Few rows say little about the size of a column.
      constexpr int64_t kFewestValues = 8;
      if (usage.role != Role::kEmbedding && !usage.may_be_grouped && !usage.is_stack &&
          weight.elements() / weight.channels() >= kFewestValues)
        safeguard.channel_scales = uneven_channels(weight, spread);
      if (safeguard.channel_scales.defined())
        safeguard.reason = kEvenedOut;
      if (!calibrates && usage.reads_raw_input && !reads_pixels(weight)) {
        safeguard.precision = Precision::kFloatActivations;
        append(safeguard.reason, "float activations, as it reads raw inputs or a spectrum");
      }
    } else if (!is_large_table(weight.elements(), usage)) {
      safeguard = {.precision = Precision::kExact, .reason = kFixedNumbers};
    } else if (calibrates) {
      safeguard = {.precision = Precision::kEightBits, .reason = "8 bits, as it is a fixed table"};
    }
  }
}

void mark_first_layer(std::vector<Layer>& layers) {
  const auto first = std::ranges::find_if(
      layers, [](const Layer& layer) { return layer.usage.role != Role::kOther; });
  if (first != layers.end() && first->usage.role != Role::kEmbedding)
    first->usage.reads_raw_input = true;
}

}  // namespace torchsmash
