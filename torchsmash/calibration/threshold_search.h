#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torchsmash/calibration/layer_inputs.h"

namespace torchsmash {

/// Finds the magnitude that a share of any number of values lies below, exactly and in constant
/// memory: each pass over the values settles some more bits of it.
///
/// As in MNN, it is the `keep`-th largest, for `keep = trunc(count * (1 - share))` in float32.
class ThresholdSearch {
 public:
  ThresholdSearch(double share, bool per_channel);

  /// Takes float32 [count, channels] on the CPU. NaN and infinity do not count.
  void add(const at::Tensor& vectors);

  /// Ends a pass over the values of all `collectives`, and returns whether they are needed again.
  bool end_pass(const Collectives& collectives);

  /// Float32 [1] or [channels].
  at::Tensor result() const;

 private:
  struct Channel {
    uint32_t key = 0;  ///< The bits that are settled.
    int64_t rank = 0;  ///< From the smallest, among the values that start with them.
    bool keeps_none = false;
  };

  double share_;
  bool per_channel_;
  unsigned digit_bits_;
  unsigned settled_bits_ = 0;
  std::vector<Channel> channels_;
  std::vector<int64_t> counts_;  ///< Of each next digit, channel after channel.
};

/// That magnitude among all of a layer's inputs, as float32 [1].
at::Tensor threshold_of(const LayerInputs& inputs, double share);

}  // namespace torchsmash
