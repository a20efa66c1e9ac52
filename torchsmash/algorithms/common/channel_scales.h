// What the algorithms share that move size between a layer's inputs and its weights.
#pragma once

#include <ATen/ATen.h>

namespace torchsmash {

/// A statistic [..., columns] as [all else, channels].
inline at::Tensor by_channel(const at::Tensor& by_column, int64_t channels) {
  return by_column.to(at::kFloat).reshape({-1, channels});
}

/// Other data may fill a channel that stayed zero or small here. So the first counts as a typical
/// one, and none as less than a tenth of that.
inline at::Tensor cautious_sizes(const at::Tensor& sizes) {
  const at::Tensor seen = sizes.masked_fill(sizes.le(0), NAN);
  const auto typical = seen.nanmedian().nan_to_num(1).item<double>();
  return seen.nan_to_num(typical).clamp_min(typical / 10);
}

/// Their logarithms, around zero.
inline at::Tensor relative_logs(const at::Tensor& sizes) {
  const at::Tensor logs = cautious_sizes(sizes).log();
  return logs - (logs.max() + logs.min()) / 2;
}

}  // namespace torchsmash
