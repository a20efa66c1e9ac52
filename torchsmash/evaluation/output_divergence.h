#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

using OutputDistance = std::function<double(const at::Tensor& original, const at::Tensor& changed)>;

/// Of class scores along the last axis, in nats.
double kl_distance(const at::Tensor& original, const at::Tensor& changed);

/// The squared error over the original's own squares.
double relative_error(const at::Tensor& original, const at::Tensor& changed);

/// Remembers a model's outputs, and says how far they have moved since: by `custom`, or else by
/// the KL divergence along `class_axis`, or else by the squared error over their own squares. The
/// last two leave padding out.
class OutputDivergence {
 public:
  OutputDivergence(Model model, const std::vector<Batch>& batches,
                   std::optional<int64_t> class_axis, OutputDistance custom = nullptr);

  /// The mean over the batches. NaN if an output is not finite.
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
