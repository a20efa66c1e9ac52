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

  /// For each axis, by how much the padding at its end exceeds `padding`. It is empty for
  /// LibTorch's convolutions, and only the CPU kernels take anything else.
  std::vector<int64_t> overhang = {};

  int64_t padded(size_t axis, int64_t length) const {
    return length + 2 * padding[axis] + (overhang.empty() ? 0 : overhang[axis]);
  }

  void add_margins(size_t axis, int64_t before, int64_t after) {
    padding[axis] += before;
    if (after == before) return;
    overhang.resize(padding.size());
    overhang[axis] += after - before;
  }
};

/// Performs im2col: rearranges `x` [batch, channels, ...] into each output's patch, as [batch,
/// positions..., kernel positions..., channels]. The result is a view, unless the convolution is
/// transposed.
at::Tensor patches_of(const at::Tensor& x, at::IntArrayRef kernel,
                      const ConvolutionGeometry& geometry);

}  // namespace torchsmash
