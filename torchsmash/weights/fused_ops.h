// Layers computed on a packed weight, for inputs of any floating type, under autograd or not.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "torchsmash/weights/packed_weight.h"

namespace torchsmash {

/// `x W[rows]^T + bias`. `bias` is undefined, or has one value for each row.
at::Tensor fused_linear(const std::shared_ptr<const PackedWeight>& weight, Range rows,
                        const at::Tensor& x, const at::Tensor& bias);

/// One value for each spatial axis.
struct ConvolutionGeometry {
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
};

/// An ungrouped convolution of a batch, as products with its patches. The weight's axes must be
/// `matrix_axes(rank, 0)`.
at::Tensor fused_convolution(const std::shared_ptr<const PackedWeight>& weight, const at::Tensor& x,
                             const at::Tensor& bias, const ConvolutionGeometry& geometry);

}  // namespace torchsmash
