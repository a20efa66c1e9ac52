#include <cmath>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/channel_scales.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/calibration/threshold_search.h"

namespace torchsmash {
namespace {

constexpr double kPercentile = 99.99;

/// A range of activations that includes zero.
struct Interval {
  double low = 0;
  double high = 0;
};

void imply_static_activations(nlohmann::json& options) {
  if (options.contains("percentile")) options.emplace("method", "percentile");
  if (options.value("percentile", kPercentile) != kPercentile && options["method"] != "percentile")
    fail("percentile is for method=percentile, not {}", options["method"].get<std::string>());
  if (options.value("maxima", "").empty()) return;
  options.emplace("method", "max");
  options.emplace("bias_correction", false);
  if (options["method"] != "max")
    fail("maxima means method=max, not {}", options["method"].get<std::string>());
}

Needs static_activations_needs(const StaticActivations& options) {
  return !options.maxima.empty() && !*options.bias_correction ? Needs::kNothing : Needs::kInputs;
}

InputRange range_over(Interval interval, int bits) {
  const int highest = (1 << bits) - 1;
  const double step = (interval.high - interval.low) / highest;
  const int zero_point = step > 0 ? static_cast<int>(std::lrint(-interval.low / step)) : 0;
  return {bits, static_cast<float>(step), zero_point};
}

Interval extremes_of(const LayerInputs& inputs) {
  Interval all;
  inputs.for_each_vector([&](const at::Tensor& vectors) {
    const auto [low, high] = vectors.aminmax();
    all = {std::min(all.low, low.item<double>()), std::max(all.high, high.item<double>())};
  });
  const at::Tensor ends = inputs.collectives().max(at::tensor({-all.low, all.high}, at::kDouble));
  return {-ends[0].item<double>(), ends[1].item<double>()};
}

Interval by_percentile(const LayerInputs& inputs, Interval all, double percentile) {
  const auto bound = threshold_of(inputs, percentile / 100).item<double>();
  return bound > 0 ? Interval{std::max(all.low, -bound), std::min(all.high, bound)} : all;
}

/// Weighs each input by the squares of the weights that multiply it.
at::Tensor weighted_histogram(const WeightWork& work, const LayerInputs& inputs, Interval all,
                              int64_t bins) {
  const at::Tensor weights =
      by_channel(work.matrix(), work.channels).norm(2, {0}, false, at::kDouble).square();
  at::Tensor counts = at::zeros({bins + 1}, at::kDouble);
  const double density = static_cast<double>(bins) / (all.high - all.low);
  auto* const count = counts.data_ptr<double>();
  const std::span by_place(weights.data_ptr<double>(), work.channels);
  inputs.for_each_vector([&](const at::Tensor& vectors) {
    const auto* value = vectors.data_ptr<float>();
    for (int64_t sets = vectors.numel() / work.channels; sets > 0; --sets) {
      for (const double weight : by_place) {
        // The order sends NaN to the first bin.
        const double bin =
            std::min(std::max(0.0, (*value++ - all.low) * density), static_cast<double>(bins));
        count[static_cast<int64_t>(bin)] += weight;
      }
    }
  });
  return inputs.collectives().sum(counts).cpu();
}

/// Searches a histogram for the clipping range with the least squared error. It shrinks both ends
/// together, and then each one alone.
Interval by_squared_error(const WeightWork& work, const LayerInputs& inputs, Interval all,
                          int bits) {
  constexpr int kBins = 8192;
  constexpr int kTrials = 64;
  constexpr double kShrinkage = 0.93;
  const at::Tensor counts = weighted_histogram(work, inputs, all, kBins);
  const double width = (all.high - all.low) / kBins;
  const at::Tensor centers = (at::arange(kBins + 1, at::kDouble) + 0.5) * width + all.low;

  Interval best = all;
  double least = INFINITY;
  for (const auto& [moves_low, moves_high] :
       {std::pair(true, true), {true, false}, {false, true}}) {
    for (int trial = 0; trial < kTrials; ++trial) {
      const double share = std::pow(kShrinkage, trial);
      const Interval tried = {moves_low ? all.low * share : best.low,
                              moves_high ? all.high * share : best.high};
      const InputRange range = range_over(tried, bits);
      const at::Tensor levels = (centers / range.step)
                                    .round()
                                    .clamp(-range.zero_point, (1 << bits) - 1 - range.zero_point);
      const auto error = (levels * range.step - centers).square().dot(counts).item<double>();
      if (error < least) std::tie(least, best) = std::pair(error, tried);
    }
  }
  return best;
}

std::optional<InputRange> range_from_data(WeightWork& work, const StaticActivations& options) {
  if (work.inputs && work.inputs->patches() < *options.min_inputs) {
    append(work.advice, "dynamic activations, as the data gave it too few inputs for a range");
    return std::nullopt;
  }
  const LayerInputs* plain = work.varied_inputs("its inputs have no fixed range");
  if (plain == nullptr) return std::nullopt;
  const LayerInputs inputs = plain->through(work.transform);
  const auto bits = *options.bits;
  const Interval all = extremes_of(inputs);
  if (options.method == StaticActivations::Method::kMax ||
      !std::isnormal(range_over(all, bits).step))
    return range_over(all, bits);
  return range_over(options.method == StaticActivations::Method::kMse
                        ? by_squared_error(work, inputs, all, bits)
                        : by_percentile(inputs, all, *options.percentile),
                    bits);
}

/// The maxima have no sign, so the range is symmetric.
std::optional<InputRange> range_from_file(WeightWork& work, const StaticActivations& options) {
  if (work.transform.rotation > 0)
    fail("the maxima are of inputs that were not rotated; give data in their place");
  if (!work.collected.defined()) {
    append(work.remark, "the file has no maximum for it");
    return std::nullopt;
  }
  if (work.collected.numel() < work.channels && work.transform.scales.defined())
    append(work.advice, "a wide range, as scaled inputs need maxima from collect --per-channel");
  const at::Tensor maxima =
      work.collected.numel() == 1 ? work.collected.expand({work.channels}) : work.collected;
  const int middle = 1 << (*options.bits - 1);
  return InputRange{*options.bits,
                    work.transform.mix(maxima).max().item<float>() / static_cast<float>(middle - 1),
                    middle};
}

std::optional<InputRange> own_range(WeightWork& work, const StaticActivations& options) {
  std::optional<InputRange> range =
      (options.maxima.empty() ? range_from_data : range_from_file)(work, options);
  if (!range) return std::nullopt;
  if (!std::isnormal(range->step)) {
    append(work.remark, "its inputs are too small for a fixed range");
    return std::nullopt;
  }
  range->step *= static_cast<float>(*options.headroom);
  return range;
}

/// Returns the float layer's mean output minus that of the compressed layer.
at::Tensor mean_error(const WeightWork& work, const LayerInputs& inputs) {
  const LayerInputs::Moments moments = inputs.through(work.transform).moments();
  const auto mean_output = [](const at::Tensor& matrix, const at::Tensor& mean) {
    return (matrix.to(at::kDouble) * for_each_row(mean, matrix.size(0))).sum(1);
  };
  return (mean_output(work.original, moments.reference_mean) -
          mean_output(work.stored(), moments.mean))
      .to(at::kFloat);
}

void apply_static_activations(WeightWork& work, const StaticActivations& options) {
  const std::optional<InputRange> range =
      work.shared_range ? work.shared_range : own_range(work, options);
  if (!range) return;
  work.transform.range = *range;
  if (!*options.bias_correction) return;
  if (const LayerInputs* inputs = work.varied_inputs("its bias is not corrected"))
    work.output_bias = mean_error(work, *inputs).nan_to_num(0, 0, 0);
}

}  // namespace

void StaticActivations::declare(OptionList& list) {
  list.add("bits", bits, 8, "bits per activation", {2, 8});
  list.add("method", method, Method::kMse, "how the range is chosen",
           {.words = {"max", "percentile", "mse"}});
  list.add("percentile", percentile, kPercentile, "of the magnitudes, for that method", {50, 100});
  list.add("bias_correction", bias_correction, true, "keeps the mean of each output");
  list.add("maxima", maxima, "a file from collect, in place of data");
  list.add("min_inputs", min_inputs, 0, "a layer with fewer calibration inputs stays dynamic",
           {0, 1 << 30});
  list.add("headroom", headroom, 1.0, "a factor that widens the range, for larger inputs", {1, 16});
}

Algorithm static_activations_algorithm() {
  return {.name = StaticActivations::kName,
          .summary = "Static per-tensor quantization of the activations of quantized layers.",
          .stage = Stage::kRange,
          .options = options_of<StaticActivations>(),
          .imply = imply_static_activations,
          .needs = static_activations_needs,
          .file_option = "maxima",
          .takes_inner_layers_only = true,
          .apply = apply_static_activations};
}

}  // namespace torchsmash
