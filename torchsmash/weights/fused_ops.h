// Layers computed on a packed weight, for inputs of any floating type, under autograd or not.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "torchsmash/weights/packed_weight.h"
#include "torchsmash/weights/patches.h"

namespace torchsmash {

/// `x W[rows]^T + bias`. `bias` is undefined, or has one value for each row.
at::Tensor fused_linear(const std::shared_ptr<const PackedWeight>& weight, Range rows,
                        const at::Tensor& x, const at::Tensor& bias);

/// An ungrouped convolution of a batch, as products with its patches. The weight's axes must be
/// `matrix_axes(rank, 0)`.
at::Tensor fused_convolution(const std::shared_ptr<const PackedWeight>& weight, const at::Tensor& x,
                             const at::Tensor& bias, const ConvolutionGeometry& geometry);

/// For a convolution that runs on the dense values of `weight`: changes `x` and `bias`, which may
/// be undefined, to do what those values cannot. Gradients pass straight through.
void prepare_dense_convolution(const PackedWeight& weight, at::Tensor& x, at::Tensor& bias);

}  // namespace torchsmash
