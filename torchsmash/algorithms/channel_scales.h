// What the algorithms share that move size between a layer's inputs and its weights.
#pragma once

#include <ATen/ATen.h>

namespace torchsmash {

/// A statistic [..., columns] as [all else, channels].
inline at::Tensor by_channel(const at::Tensor& by_column, int64_t channels) {
  return by_column.to(at::kFloat).reshape({-1, channels});
}

/// The logarithms of sizes, around zero. A channel that stayed zero counts as a small one.
inline at::Tensor relative_logs(const at::Tensor& sizes) {
  const at::Tensor finite = sizes.nan_to_num(0, 0, 0);
  const at::Tensor logs = finite.clamp_min(1e-5 * finite.max().item<double>() + 1e-30).log();
  return logs - (logs.max() + logs.min()) / 2;
}

}  // namespace torchsmash
