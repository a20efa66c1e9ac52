#include "torchsmash/evaluation/metrics/comparison.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

/// Returns for each row whether it looks like the output of a softmax.
at::Tensor are_probabilities(const at::Tensor& rows) {
  const double tolerance = rows.element_size() < 4 ? 1e-2 : 1e-4;
  at::Tensor flags = rows.amin(1, /*keepdim=*/true).ge(0);
  return flags.any().item<bool>() ? flags & (rows.sum(1, true, at::kDouble) - 1).abs().lt(tolerance)
                                  : flags;
}

}  // namespace

void Comparison::update(const at::Tensor& first, const at::Tensor& second) {
  if (second.defined() != needs_truth_) {
    fail("the call type {} does not suit it, as it scores {}", call_type(),
         needs_truth_ ? "one tensor against another" : "an output alone");
  }
  const std::string& type = call_type();
  const bool is_truth_first = type.starts_with("gt_") || type == "x_y" || type == "pairwise_y_gt";
  is_truth_first ? compare(second, first) : compare(first, second);
}

void check_alike(const at::Tensor& output, const at::Tensor& truth) {
  if (output.sizes() != truth.sizes())
    fail("an output of shape {} does not fit a truth of shape {}", output.sizes().vec(),
         truth.sizes().vec());
  for (const at::Tensor& values : {output, truth}) {
    if (values.is_floating_point() && !std::isfinite(values.min().item<double>()))
      fail("a value is NaN or infinity");
  }
}

void check_class_scores(const at::Tensor& scores) {
  if (!scores.is_floating_point() || scores.dim() == 0)
    fail("it needs scores along the last axis of a float tensor");
  if (scores.dim() == 1 || scores.size(-1) == 1)
    fail("the model returns one score a sample, but this metric needs one for each class");
  if (!scores.amax(-1).isfinite().all().item<bool>()) fail("a position has no finite score");
}

ClassScores::ClassScores(const at::Tensor& scores) {
  check_class_scores(scores);
  rows_ = scores.reshape({-1, scores.size(-1)});
  positions_ = scores.sizes().slice(0, scores.dim() - 1).vec();
  are_probabilities_ = are_probabilities(rows_);
}

at::Tensor ClassScores::log_probabilities(int64_t first, int64_t count) const {
  const at::Tensor scores = rows_.slice(0, first, first + count).to(at::kFloat);
  const at::Tensor flags = are_probabilities_.slice(0, first, first + count);
  return (flags.any().item<bool>() ? at::where(flags, scores.log(), scores) : scores)
      .log_softmax(1)
      .cpu();
}

at::Tensor ClassScores::map(
    const std::function<at::Tensor(const at::Tensor&, int64_t)>& compute) const {
  constexpr int64_t kElementsInCache = 1 << 19;
  const int64_t count = std::max<int64_t>(2, kElementsInCache / classes());
  std::vector<at::Tensor> parts;
  for (int64_t first = 0; first < rows_.size(0); first += count)
    parts.push_back(compute(log_probabilities(first, count), first));
  const at::Tensor all = at::cat(parts);
  std::vector<int64_t> shape = positions_;
  shape.insert(shape.end(), all.sizes().begin() + 1, all.sizes().end());
  return all.reshape(shape);
}

std::vector<Option> PixelRange::options() {
  constexpr int64_t kLargest = 1'000'000'000;
  return {{"min", 0.0, "the value of black", {}, -kLargest, kLargest},
          {"max",
           0.0,
           "the value of white; if both are 0, it is 255 for integers and 1 for floats",
           {},
           -kLargest,
           kLargest}};
}

PixelRange::PixelRange(const nlohmann::json& options)
    : min_(options.at("min").get<double>()), max_(options.at("max").get<double>()) {
  if (min_ >= max_ && (min_ != 0 || max_ != 0))
    fail("an image metric's max, {}, must be above its min, {}", max_, min_);
}

at::Tensor PixelRange::scaled(const at::Tensor& values) const {
  const bool is_given = max_ > min_;
  const double range = is_given ? max_ - min_ : values.is_floating_point() ? 1 : 255;
  at::Tensor result = (values.to(at::kFloat) - min_) / range;
  const auto least = result.min().item<double>();
  const auto most = result.max().item<double>();
  if (!std::isfinite(least + most)) fail("a value is NaN or infinity");
  if (!is_given && (least < -0.5 || most > 1.5)) {
    fail("values run from {:.3g} to {:.3g}, far outside 0 to {}; set the options min and max",
         least * range, most * range, range);
  }
  return result;
}

at::Tensor PixelRange::images(const at::Tensor& values) const {
  constexpr int64_t kMaxChannels = 4;
  const bool has_channels_last =
      values.dim() == 4 && values.size(1) > kMaxChannels && values.size(3) <= kMaxChannels;
  if (values.dim() != 4 || has_channels_last)
    fail("it needs images as [samples, channels, height, width], not {}", values.sizes().vec());
  return scaled(values);
}

nlohmann::json PixelRange::protocol() const {
  return {{"range",
           max_ > min_ ? fmt::format("{} to {}", min_, max_) : "0 to 1, or to 255 for integers"}};
}

}  // namespace torchsmash
