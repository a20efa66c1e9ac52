#pragma once

#include <optional>

#include "torchsmash/weights/packed/cpu_static.h"

namespace torchsmash {

/// A depthwise convolution in integers, between a layer with a bounded activation such as ReLU6 and
/// a static one. The bound gives its inputs a range without calibration, and with 15 bits one range
/// serves all channels.
class IntegerDepthwise {
 public:
  /// `quantizer` is that of the static layer. It must outlive the result, and is told of any NaN.
  /// Returns nothing if the kernel cannot take the layers, or would add more than a tenth to the
  /// noise of the static layer's own rounding.
  static std::optional<IntegerDepthwise> between(const CpuConvolution& before,
                                                 const CpuConvolution& depthwise,
                                                 StaticQuantizer& quantizer);

  const kernels::IntegerFilter& filter() const { return filter_; }

  /// Redirects the output of the layer before to `inputs`.
  kernels::Output writing_to(kernels::Output out, int16_t* inputs) const;

 private:
  IntegerDepthwise(const CpuConvolution& depthwise, float input_step, std::atomic<bool>* has_nan);

  at::Tensor memory_;
  kernels::IntegerFilter filter_;
  std::vector<float> factors_;
  std::atomic<bool>* has_nan_;
};

}  // namespace torchsmash
