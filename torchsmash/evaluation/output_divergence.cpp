#include "torchsmash/evaluation/output_divergence.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/padding.h"

namespace torchsmash {

double kl_distance(const at::Tensor& original, const at::Tensor& changed) {
  const auto metric = std::static_pointer_cast<StatefulMetric>(make_metric("kl_divergence"));
  metric->update(original, changed);
  return metric->compute().value;
}

double relative_error(const at::Tensor& original, const at::Tensor& changed) {
  const at::Tensor wide = original.to(at::kDouble);
  return ((changed - wide).square().sum() / wide.square().sum().clamp_min(1e-30)).item<double>();
}

OutputDivergence::OutputDivergence(Model model, const std::vector<Batch>& batches,
                                   std::optional<int64_t> class_axis, OutputDistance custom)
    : model_(std::move(model)),
      data_(batches),
      class_axis_(class_axis),
      custom_(std::move(custom)),
      originals_(outputs()) {
  for (const at::Tensor& original : originals_) {
    if (!(original.max().item<double>() < INFINITY))
      fail("{} returns NaN or infinity on the data", model_.name());
  }
}

std::vector<at::Tensor> OutputDivergence::outputs() const {
  const InferenceScope scope(model_);
  std::vector<at::Tensor> all(data_.size());
  for (int64_t i = 0; i < data_.size(); ++i) {
    const Batch batch = data_.batch(i);
    all[i] = select_output(model_, scope.run(batch.inputs)).clone();
    if (custom_) continue;
    if (class_axis_) all[i] = all[i].movedim(*class_axis_, -1);
    all[i] = Padding(model_, batch).real_part(all[i], class_axis_ ? 1 : 0);
  }
  return all;
}

double OutputDivergence::loss() const {
  const std::vector<at::Tensor> changed = outputs();
  const OutputDistance distance = custom_ ? custom_ : class_axis_ ? kl_distance : relative_error;
  double sum = 0;
  for (size_t i = 0; i < changed.size(); ++i) {
    if (changed[i].sizes() != originals_[i].sizes() ||
        !std::isfinite(changed[i].max().item<double>()))
      return NAN;
    sum += distance(originals_[i], changed[i]);
  }
  return sum / static_cast<double>(changed.size());
}

}  // namespace torchsmash
