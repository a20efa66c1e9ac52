#pragma once

#include <string_view>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/padding.h"

namespace torchsmash {

/// The arguments of one `StatefulMetric::update`. A pairwise metric gets the output alone.
struct MetricArguments {
  at::Tensor first;
  at::Tensor second = {};
};

/// Holds one batch together with the model's output for it.
class EvaluatedBatch {
 public:
  /// Throws if the output is empty or has NaN or +infinity. `first_sample` is the index of the
  /// batch's first sample, for error messages.
  EvaluatedBatch(const Model& model, const DataModule& data, Batch batch, Output output,
                 int64_t first_sample);

  const at::Tensor& output() const { return output_.values; }

  /// Returns the arguments of each `update` call. A custom metric gets the batch as it is. A
  /// built-in one gets each sample of a padded batch separately, without its padding, and gets
  /// class scores along the last axis.
  std::vector<MetricArguments> arguments_for(const StatefulMetric& metric) const;

 private:
  /// Returns the tensor that a call type names `x`, `y` or `gt`.
  at::Tensor part(std::string_view name) const;

  const Model& model_;
  const DataModule& data_;
  Batch batch_;
  Output output_;
  int64_t first_sample_;
  Padding padding_;
};

}  // namespace torchsmash
