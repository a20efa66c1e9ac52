#include "torchsmash/evaluation/evaluated_batch.h"

#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metrics/comparison.h"

namespace torchsmash {
namespace {

/// Minus infinity is allowed, because it may mask out a class.
void check_values(const at::Tensor& values, std::string_view what, int64_t first_sample) {
  if (values.numel() == 0) fail("{} has no elements", what);
  if (!values.is_floating_point() || values.max().item<double>() < INFINITY) return;
  const at::Tensor broken = values.lt(INFINITY)
                                .logical_not()
                                .reshape({values.dim() == 0 ? 1 : values.size(0), -1})
                                .any(1);
  fail("{} has NaN or infinity at sample {}", what,
       first_sample + broken.nonzero()[0].item<int64_t>());
}

std::vector<MetricArguments> samples_without_padding(const MetricArguments& whole,
                                                     const at::Tensor& is_real) {
  const bool has_second = whole.second.defined();
  if (has_second && (whole.first.dim() < 2 || whole.second.dim() < 2 ||
                     whole.first.sizes().slice(0, 2) != whole.second.sizes().slice(0, 2)))
    return {whole};
  std::vector<MetricArguments> samples;
  for (int64_t i = 0; i < is_real.size(0); ++i) {
    if (!is_real[i].any().item<bool>()) continue;
    const auto real = [&](const at::Tensor& x) { return x[i].index({is_real[i]}).unsqueeze(0); };
    samples.push_back({real(whole.first), has_second ? real(whole.second) : at::Tensor()});
  }
  return samples;
}

}  // namespace

EvaluatedBatch::EvaluatedBatch(const Model& model, const DataModule& data, Batch batch,
                               Output output, int64_t first_sample)
    : model_(model),
      data_(data),
      batch_(std::move(batch)),
      output_(std::move(output)),
      first_sample_(first_sample),
      padding_(model, batch_) {
  check_values(output_.values, "the output of " + model.name(), first_sample);
}

at::Tensor EvaluatedBatch::part(std::string_view name) const {
  if (name == "y") return output();
  if (name == "gt" && !batch_.labels.defined()) fail("it needs labels, and the data has none");
  const at::Tensor& values = name == "x" ? batch_.inputs[0] : batch_.labels;
  check_values(values, name == "x" ? "the input" : "the label", first_sample_);
  return values.to(output().device());
}

std::vector<MetricArguments> EvaluatedBatch::arguments_for(const StatefulMetric& metric) const {
  const auto* ours = dynamic_cast<const Comparison*>(&metric);
  const bool has_classes =
      ours != nullptr && ours->scores_classes() && output().is_floating_point();
  const std::string_view type = metric.is_pairwise() ? "y" : std::string_view(metric.call_type());
  // Faulty labels are reported before a missing class axis.
  if (type.find("gt") != std::string_view::npos) part("gt");
  const int64_t axis =
      has_classes && output().dim() > 1 ? required_class_axis(model_, batch_, output_) : -1;
  const auto arranged = [&](std::string_view name) {
    at::Tensor values = part(name);
    if (has_classes && name == "y" && axis >= 0 && axis < values.dim() - 1)
      return values.movedim(axis, -1);
    if (ours == nullptr || name != "gt") return values;
    if (!has_classes)
      return values.squeeze().sizes() == output().squeeze().sizes() ? values.reshape_as(output())
                                                                    : values;
    const int64_t named = data_.protocol().value(kNamedClassesKey, int64_t{0});
    if (named > 0 && output().dim() > 1 && named != output().size(axis)) {
      fail(
          "the data names {} classes, and the model has {}, so their numbers are unknown; label "
          "the samples with the model's class numbers",
          named, output().size(axis));
    }
    return class_labels(values, output(), axis);
  };
  const size_t middle = type.find('_');
  const MetricArguments whole{
      arranged(type.substr(0, middle)),
      middle == std::string_view::npos ? at::Tensor() : arranged(type.substr(middle + 1))};
  if (ours == nullptr) return {whole};
  const at::Tensor is_real = padding_.flags_for_output(arranged("y"), has_classes ? 1 : 0);
  return is_real.defined() ? samples_without_padding(whole, is_real) : std::vector{whole};
}

}  // namespace torchsmash
