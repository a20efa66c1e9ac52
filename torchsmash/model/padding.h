#pragma once

#include <vector>

#include "torchsmash/data/batch.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

/// The positions that only fill a batch's sequences up to one length, as its masks and labels show.
class Padding {
 public:
  Padding() = default;
  Padding(const Model& model, const Batch& batch);

  /// True for each real position of [samples, steps], [steps, samples] or [samples * steps].
  /// Undefined if no mask has that shape, or if nothing is padded.
  at::Tensor flags_for(at::IntArrayRef positions) const;

  /// The same for an output [samples, steps, ...]. Its last `whole_axes` axes are never positions.
  at::Tensor flags_for_output(const at::Tensor& output, int64_t whole_axes) const;

  /// An output as [real positions, ...], or as it is if it has no padding.
  at::Tensor real_part(const at::Tensor& output, int64_t whole_axes) const;

  /// An output's gradient with zeros in the place of padding.
  at::Tensor cleared(const at::Tensor& gradient) const;

 private:
  std::vector<at::Tensor> masks_;  ///< Bool [samples, steps], true where it is real.
};

}  // namespace torchsmash
