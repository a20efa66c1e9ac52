// Layers computed on a packed weight, for inputs of any floating type, under autograd or not.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "torchsmash/weights/packed/packed_weight.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// Whether autograd must record a layer on `x` and `bias`, which may be undefined.
bool needs_gradient(const at::Tensor& x, const at::Tensor& bias);

/// Computes `x W[rows]^T + bias`. `bias` is undefined, or has one value for each row.
at::Tensor fused_linear(const std::shared_ptr<const PackedWeight>& weight, Range rows,
                        const at::Tensor& x, const at::Tensor& bias);

/// Convolves a batch on the CPU, in the given memory format. The weight's axes must be
/// `matrix_axes(rank, 0)`. If it needs a gradient, it must be ungrouped.
at::Tensor fused_convolution(const std::shared_ptr<const PackedWeight>& weight, const at::Tensor& x,
                             const at::Tensor& bias, const ConvolutionGeometry& geometry,
                             at::MemoryFormat format);

/// Prepares a convolution on the dequantized `weight`, by applying what its values cannot express
/// to `x` and to `bias`, which may be undefined. Gradients use the straight-through estimator.
void prepare_dense_convolution(const PackedWeight& weight, at::Tensor& x, at::Tensor& bias);

/// The arguments of `at::embedding_bag`.
struct Bags {
  at::Tensor indices;
  at::Tensor offsets;
  at::Tensor weights;  ///< Undefined, or one for each index.
  bool includes_last_offset = false;
  bool takes_mean = false;
  int64_t padding = -1;
};

/// Computes the four results of `at::embedding_bag` without materializing the rows. The result is
/// empty if it needs a gradient, or if the arguments are unusual or wrong, which leaves them to
/// LibTorch.
std::vector<at::Tensor> fused_bags(const PackedWeight& table, const Bags& bags,
                                   at::ScalarType type);

}  // namespace torchsmash
