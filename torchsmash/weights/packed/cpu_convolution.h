// Convolution on the CPU kernels, which work channels-last.
#pragma once

#include <ATen/core/Tensor.h>

#include "torchsmash/weights/packed/cpu_matmul.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// Whether the kernels are faster than LibTorch on the dense values, for a weight of this shape.
/// They are not where a group has too few outputs to fill their vectors, unless it is depthwise.
bool suits_cpu_kernels(at::IntArrayRef weight_shape, int64_t groups);

/// Whether `convolve_on_cpu` takes the depthwise kernel, which never quantizes its inputs.
bool runs_depthwise(const kernels::PanelLayout& layout, at::IntArrayRef weight_shape,
                    int64_t groups);

/// `image` is contiguous float32 [batch, positions..., channels], and so is the result. `bias` has
/// a value for each row, or is null. The weight's axes must be `matrix_axes(rank, 0)`.
at::Tensor convolve_on_cpu(const CpuMatmul& matmul, at::IntArrayRef weight_shape,
                           const at::Tensor& image, const float* bias,
                           const ConvolutionGeometry& geometry);

/// `x.movedim(1, -1).contiguous()` and `x.movedim(-1, 1).contiguous()` for float32, but several
/// times as fast as LibTorch's.
at::Tensor to_channels_last(const at::Tensor& x);
at::Tensor to_channels_first(const at::Tensor& x);

}  // namespace torchsmash
