#pragma once

#include <string_view>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/padding.h"

namespace torchsmash {

/// The arguments of one `StatefulMetric::update`. A pairwise metric gets the output alone.
struct Shown {
  at::Tensor first;
  at::Tensor second = {};
};

/// One batch, with what the model made of it.
class Scene {
 public:
  /// Throws if the output is empty or broken. `first_sample` numbers the samples in messages.
  Scene(const Model& model, const DataModule& data, Batch batch, Output output,
        int64_t first_sample);

  const at::Tensor& output() const { return output_.values; }

  /// A user's metric sees the batch as it is. One of ours sees each sample of a padded batch apart,
  /// without its padding, and sees class scores along the last axis.
  std::vector<Shown> shown_to(const StatefulMetric& metric) const;

 private:
  /// By its name in a call type.
  at::Tensor part(std::string_view name) const;

  const Model& model_;
  const DataModule& data_;
  Batch batch_;
  Output output_;
  int64_t first_sample_;
  Padding padding_;
};

}  // namespace torchsmash
