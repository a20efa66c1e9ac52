#pragma once

#include <vector>

#include "torchsmash/data/batch.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

/// Finds the padding in a batch of sequences, from its attention masks and labels.
class Padding {
 public:
  Padding() = default;
  Padding(const Model& model, const Batch& batch);

  /// Returns true for each non-padding position of [samples, steps], [steps, samples] or [samples *
  /// steps]. The result is undefined if no mask has that shape, or if nothing is padded.
  at::Tensor flags_for(at::IntArrayRef positions) const;

  /// Returns `flags_for` the positions of an output [samples, steps, ...]. Its last `whole_axes`
  /// axes are never positions.
  at::Tensor flags_for_output(const at::Tensor& output, int64_t whole_axes) const;

  /// Returns an output as [non-padding positions, ...], or unchanged if it has no padding.
  at::Tensor real_part(const at::Tensor& output, int64_t whole_axes) const;

  /// Zeroes an output's gradient at the padding positions.
  at::Tensor cleared(const at::Tensor& gradient) const;

 private:
  std::vector<at::Tensor> masks_;  ///< Bool [samples, steps]; false at padding.
};

}  // namespace torchsmash
