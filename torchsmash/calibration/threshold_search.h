#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torchsmash/calibration/layer_inputs.h"

namespace torchsmash {

/// Finds an exact quantile of the magnitudes in constant memory, by radix selection: each pass over
/// the values determines some more bits of it.
///
/// As in MNN, it is the `keep`-th largest, for `keep = trunc(count * (1 - share))` in float32.
class ThresholdSearch {
 public:
  ThresholdSearch(double share, bool per_channel);

  /// Takes float32 [count, channels] on the CPU. NaN and infinity do not count.
  void add(const at::Tensor& vectors);

  /// Ends a pass over the values of all processes, and returns whether another is needed.
  bool end_pass(const Collectives& collectives);

  /// Returns float32 [1] or [channels].
  at::Tensor result() const;

 private:
  struct Channel {
    uint32_t key = 0;  ///< The leading bits that are known.
    int64_t rank = 0;  ///< The rank from the smallest, among the values with those bits.
    bool keeps_none = false;
  };

  double share_;
  bool per_channel_;
  unsigned digit_bits_;
  unsigned settled_bits_ = 0;
  std::vector<Channel> channels_;
  std::vector<int64_t> counts_;  ///< A histogram of the next digit for each channel.
};

/// Returns the `share` quantile of the magnitudes of a layer's inputs, as float32 [1].
at::Tensor threshold_of(const LayerInputs& inputs, double share);

}  // namespace torchsmash
