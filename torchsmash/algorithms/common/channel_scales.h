// Helpers for the algorithms that migrate magnitude between a layer's activations and its weights.
#pragma once

#include <ATen/ATen.h>

namespace torchsmash {

/// Reshapes a statistic from [..., columns] to [everything else, channels].
inline at::Tensor by_channel(const at::Tensor& by_column, int64_t channels) {
  return by_column.to(at::kFloat).reshape({-1, channels});
}

/// Regularizes per-channel magnitudes, since a channel that was zero or small in calibration may be
/// large on other data. Zeros become the median, and nothing stays below a tenth of the median.
inline at::Tensor cautious_sizes(const at::Tensor& sizes) {
  const at::Tensor seen = sizes.masked_fill(sizes.le(0), NAN);
  const auto typical = seen.nanmedian().nan_to_num(1).item<double>();
  return seen.nan_to_num(typical).clamp_min(typical / 10);
}

/// Returns the logarithms of the regularized magnitudes, centered on zero.
inline at::Tensor relative_logs(const at::Tensor& sizes) {
  const at::Tensor logs = cautious_sizes(sizes).log();
  return logs - (logs.max() + logs.min()) / 2;
}

}  // namespace torchsmash
