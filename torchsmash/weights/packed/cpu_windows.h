// Depthwise convolution and pooling on the CPU kernels. An image is contiguous float32 [batch,
// positions..., channels].
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/kernel_set.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// Returns [batch, positions..., channels] for the outputs of a kernel that slides over an image of
/// the sizes `image`. Along an axis where it does not fit, the size is zero.
at::DimVector window_sizes(at::IntArrayRef image, at::IntArrayRef kernel,
                           const ConvolutionGeometry& geometry, int64_t channels);

/// `weights` is [taps][channels].
void convolve_depthwise(const at::Tensor& image, const float* weights, at::IntArrayRef kernel,
                        const ConvolutionGeometry& geometry, const kernels::Output& out);

/// The same for an image of int16, which gives byte codes.
void convolve_depthwise(const at::Tensor& image, const kernels::IntegerFilter& filter,
                        at::IntArrayRef kernel, const ConvolutionGeometry& geometry,
                        uint8_t* codes);

/// The image may also be byte codes. `out` is as `KernelSet::pool_floats` needs it.
void pool_on_cpu(const at::Tensor& image, at::IntArrayRef kernel,
                 const ConvolutionGeometry& geometry, const kernels::Pooling& pooling,
                 const kernels::Output& out);

/// Returns the mean over the positions, as [batch, channels].
at::Tensor global_average_on_cpu(const at::Tensor& image);

/// Multiplies each pixel by its sample's `factors`, which are contiguous [batch, channels].
void scale_channels_on_cpu(const at::Tensor& image, const at::Tensor& factors,
                           const kernels::Output& out);

/// Does that in the calling thread for `some` pixels of the batch, of which `out` starts at the
/// first.
void scale_pixels(const at::Tensor& image, const at::Tensor& factors, kernels::Range some,
                  const kernels::Output& out);

/// Takes the images' concatenated channels as the sums of `out`. These images have the sizes
/// [batch, channels, positions...], and only in memory their channels last.
void join_channels_on_cpu(at::TensorList images, const kernels::Output& out);

}  // namespace torchsmash
