#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace torchsmash {

struct ConvolutionGeometry {
  std::vector<int64_t> stride;  ///< This and the next two have one value for each spatial axis.
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  int64_t groups = 1;
  bool transposed = false;
};

/// The inputs that each output of a convolution is made from: `x` [batch, channels, ...] as
/// [batch, positions..., kernel positions..., channels], which is a view unless it is transposed.
at::Tensor patches_of(const at::Tensor& x, at::IntArrayRef kernel,
                      const ConvolutionGeometry& geometry);

}  // namespace torchsmash
