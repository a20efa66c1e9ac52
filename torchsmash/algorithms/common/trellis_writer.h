#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/panels.h"
#include "torchsmash/weights/format/quantize.h"

namespace torchsmash {

/// Builds a `CompressedWeight` of trellis codes, one column of a run of rows at a time. Threads may
/// write different runs.
class TrellisWriter {
 public:
  /// The scales are fitted to the float32 `matrix`. `importance` is the loss that a squared error
  /// causes in each row; without it, each row gets the same relative error. Error feedback adds
  /// `feedback` times the variance of the rounding errors to that of the values.
  TrellisWriter(const at::Tensor& matrix, const QuantScheme& format,
                const at::Tensor& importance = {}, double feedback = 0);

  /// Calls `visit` for the rows of each run, on LibTorch's threads.
  void for_each_run(c10::function_ref<void(kernels::Range)> visit) const;

  /// Stores the best codes for one column of a run, and replaces `values` by what they stand for.
  void put(kernels::Range run, int64_t column, std::span<float> values);

  CompressedWeight finish() const;

 private:
  CompressedWeight outline_;  ///< It lacks only the values.
  kernels::Trellis trellis_;
  at::Tensor scales_;  ///< Float32 [groups, rows].
  at::Tensor costs_;   ///< Of a squared error in the levels, like `scales_`.
  at::Tensor codes_;   ///< [columns, rows].
};

/// Quantizes a finite matrix with no error feedback.
CompressedWeight quantize_with_trellis(const at::Tensor& matrix, const QuantScheme& format);

}  // namespace torchsmash
