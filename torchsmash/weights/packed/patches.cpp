#include "torchsmash/weights/packed/patches.h"

#include <ATen/ATen.h>

namespace torchsmash {
namespace {

/// A transposed convolution is a plain one, with the kernel reversed, of its input spread out.
at::Tensor transposed_patches(at::Tensor x, at::IntArrayRef kernel,
                              const ConvolutionGeometry& geometry) {
  const auto spatial = std::ssize(kernel);
  ConvolutionGeometry plain = {.stride = std::vector<int64_t>(spatial, 1),
                               .dilation = geometry.dilation};
  std::vector<int64_t> kernel_axes;
  for (int64_t axis = 0; axis < spatial; ++axis) {
    std::vector<int64_t> sizes = x.sizes().vec();
    sizes[2 + axis] = (sizes[2 + axis] - 1) * geometry.stride[axis] + 1;
    const at::Tensor spread = x.new_zeros(sizes);
    spread.slice(2 + axis, 0, sizes[2 + axis], geometry.stride[axis]).copy_(x);
    x = spread;
    plain.padding.push_back((kernel[axis] - 1) * geometry.dilation[axis] - geometry.padding[axis]);
    kernel_axes.push_back(1 + spatial + axis);
  }
  return patches_of(x, kernel, plain).flip(kernel_axes);
}

}  // namespace

at::Tensor patches_of(const at::Tensor& x, at::IntArrayRef kernel,
                      const ConvolutionGeometry& geometry) {
  if (geometry.transposed) return transposed_patches(x, kernel, geometry);
  const auto spatial = std::ssize(kernel);
  std::vector<int64_t> pads = {0, 0};
  for (int64_t axis = spatial - 1; axis >= 0; --axis) {
    pads.insert(pads.end(), 2, geometry.padding[axis]);
  }
  at::Tensor patches = at::constant_pad_nd(x.movedim(1, -1).contiguous(), pads);
  for (int64_t axis = 0; axis < spatial; ++axis) {
    const int64_t step = geometry.dilation[axis];
    const int64_t reach = (kernel[axis] - 1) * step + 1;
    patches = patches.unfold(1 + axis, reach, geometry.stride[axis]).slice(-1, 0, reach, step);
  }
  return patches.movedim(1 + spatial, -1);
}

}  // namespace torchsmash
