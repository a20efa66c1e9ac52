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

/// Performs im2col: rearranges `x` [batch, channels, ...] into each output's patch, as [batch,
/// positions..., kernel positions..., channels]. The result is a view, unless the convolution is
/// transposed.
at::Tensor patches_of(const at::Tensor& x, at::IntArrayRef kernel,
                      const ConvolutionGeometry& geometry);

}  // namespace torchsmash
