// Convolution on the CPU kernels, which work channels-last.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "torchsmash/weights/packed/cpu_matmul.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// Whether each channel has a filter of its own, which is small enough for the depthwise kernel.
bool is_depthwise(at::IntArrayRef weight_shape, int64_t groups);

/// Whether the groups have too few outputs to pay for quantizing their patches. Without a static
/// range, the kernels then multiply floats.
bool has_narrow_groups(at::IntArrayRef weight_shape, int64_t groups);

/// Whether the kernels are faster than LibTorch on the dense values, for a weight of this shape.
/// They are not where a group has too few outputs to fill their vectors, unless it is depthwise.
bool suits_cpu_kernels(at::IntArrayRef weight_shape, int64_t groups);

/// Whether `convolve_on_cpu` takes the depthwise kernel, which never quantizes its inputs.
bool runs_depthwise(const kernels::PanelLayout& layout, at::IntArrayRef weight_shape,
                    int64_t groups);

/// A convolution with its epilogue. The weight's axes must be `matrix_axes(rank, 0)`.
struct CpuConvolution {
  /// Packs a float32 weight for one call, which pays only if it is small.
  static CpuConvolution of_floats(const at::Tensor& weight, const ConvolutionGeometry& geometry,
                                  const kernels::Output& out);

  CpuMatmul matmul;
  InputTransform transform;
  at::DimVector shape;  ///< Of the weight.
  ConvolutionGeometry geometry;
  kernels::Output out;      ///< It has all the rows, and is laid out like an image.
  at::Tensor storage = {};  ///< Memory that the members above point into.

  at::IntArrayRef kernel() const { return at::IntArrayRef(shape).slice(2); }
  bool is_depthwise() const {
    return runs_depthwise(matmul.panels().layout, shape, geometry.groups);
  }

  /// Whether each output reads the input at its own position and no other.
  bool is_pointwise() const;

  kernels::Output group_of(const kernels::Output& all, int64_t group) const;

  /// Returns the values of a weight with few columns as [columns][rows], and then some zeros.
  at::Tensor taps() const;
};

/// Transforms and convolves `image`, which is contiguous float32 [batch, positions..., channels].
/// For a weight that `reads_codes`, it may be those codes instead.
void convolve_on_cpu(const CpuConvolution& layer, const at::Tensor& image);

/// Runs a pointwise layer that is not static on `image` times its samples' `factors`, which are
/// contiguous [batch, channels]. The product is made a few pixels at a time, and never stored.
void convolve_gated(const CpuConvolution& layer, const at::Tensor& image,
                    const at::Tensor& factors);

/// Computes a range of a convolution's output positions, of which `out` starts at the first.
using PartialConvolution = std::function<void(Range positions, const kernels::Output& out)>;

/// Does the work that all positions share, for a layer that is not depthwise. The layer must
/// outlive the result, which any thread may call. A pointwise layer with no transform reads `image`
/// only in those calls.
PartialConvolution start_convolution(const CpuConvolution& layer, const at::Tensor& image);

/// `x.movedim(1, -1).contiguous()` and `x.movedim(-1, 1).contiguous()` for float32, but several
/// times as fast as LibTorch's.
at::Tensor to_channels_last(const at::Tensor& x);
at::Tensor to_channels_first(const at::Tensor& x);

}  // namespace torchsmash
