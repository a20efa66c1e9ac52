#include "torchsmash/evaluation/metric.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/running_mean.h"

namespace torchsmash {

StatefulMetric::StatefulMetric(MetricInfo info, std::string_view call_type)
    : Metric(std::move(info)), call_type_("y_gt") {
  set_call_type(call_type);
}

void StatefulMetric::set_call_type(std::string_view call_type) {
  static const std::vector<std::string> known = {
      "y_gt", "gt_y",          "x_gt",          "gt_x",   "x_y",     "y_x",
      "y",    "pairwise_y_gt", "pairwise_gt_y", "single", "pairwise"};
  const std::string asked = normalized(call_type);
  if (std::ranges::count(known, asked) == 0) fail_unknown("call type", call_type, known);
  if (asked.starts_with("pairwise") && call_type_ == "y")
    fail("{} scores an output alone, so it cannot be pairwise", info().name);
  if (asked == "single") {
    if (is_pairwise()) call_type_.erase(0, call_type_.find('_') + 1);
  } else if (asked != "pairwise") {
    call_type_ = asked;
  } else if (!is_pairwise()) {
    call_type_ = call_type_.starts_with("y_") ? "pairwise_y_gt" : "pairwise_gt_y";
  }
}

std::vector<at::Tensor> StatefulMetric::state() const {
  fail("{} cannot be split among processes, as it lacks state() and merge()", info().name);
}

void StatefulMetric::merge(const std::vector<at::Tensor>& /*other*/) { StatefulMetric::state(); }

MeanMetric::MeanMetric(MetricInfo info, std::string_view call_type)
    : StatefulMetric(std::move(info), call_type), mean_(std::make_unique<RunningMean>()) {}

MeanMetric::~MeanMetric() = default;

void MeanMetric::reset() { *mean_ = {}; }

void MeanMetric::update(const at::Tensor& first, const at::Tensor& second) {
  const at::Tensor scores = score(first, second);
  if (!scores.defined() || scores.dim() == 0)
    fail("score must return a value for each sample, along the first axis");
  if (!scores.isfinite().all().item<bool>()) fail("a score is NaN or infinity");
  mean_->add(scores);
}

MetricResult MeanMetric::compute() { return mean_->result(); }

std::vector<at::Tensor> MeanMetric::state() const { return {mean_->state()}; }

void MeanMetric::merge(const std::vector<at::Tensor>& other) { mean_->merge(other.at(0)); }

}  // namespace torchsmash
