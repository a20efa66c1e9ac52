#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

using OutputDistance = std::function<double(const at::Tensor& original, const at::Tensor& changed)>;

/// Returns the KL divergence in nats between class scores along the last axis.
double kl_distance(const at::Tensor& original, const at::Tensor& changed);

/// Returns the squared error divided by the squared norm of the original.
double relative_error(const at::Tensor& original, const at::Tensor& changed);

/// Records a model's outputs, and measures how far they have changed since. The distance is
/// `custom` if given, else the KL divergence along `class_axis` if given, else `relative_error`.
/// The last two ignore padding.
class OutputDivergence {
 public:
  OutputDivergence(Model model, const std::vector<Batch>& batches,
                   std::optional<int64_t> class_axis, OutputDistance custom = nullptr);

  /// Returns the mean distance over the batches, or NaN if an output is not finite.
  double loss() const;

 private:
  std::vector<at::Tensor> outputs() const;

  Model model_;
  DataModule data_;
  std::optional<int64_t> class_axis_;
  OutputDistance custom_;
  std::vector<at::Tensor> originals_;
};

}  // namespace torchsmash
