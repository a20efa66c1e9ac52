// Changes what a weight is, in place, so that every module that holds it follows.
// No other thread may use the weight during the change.
#pragma once

#include <ATen/core/Tensor.h>

#include "torchsmash/weights/compressed_weight.h"

namespace torchsmash {

/// Makes `weight` read as zero wherever `keep`, of the same shape, is zero. The stored values stay,
/// and only the kept ones get gradients. A second mask adds to the first.
void mask(const at::Tensor& weight, const at::Tensor& keep);

/// Takes the mask off, if there is one, so that the stored values show again.
void unmask(const at::Tensor& weight);

/// Replaces the values of `weight`, and any mask, by `compressed`. The float storage is freed,
/// the gradient is dropped, and the weight is read-only from then on.
void pack(const at::Tensor& weight, const CompressedWeight& compressed);

/// Makes a packed weight an ordinary tensor of its dequantized values. Others stay as they are.
/// Input thresholds, an input range and an output bias go with the packing.
void unpack(const at::Tensor& weight);

bool is_packed(const at::Tensor& weight);

/// The values that `weight` reads as, in an ordinary tensor. An ordinary one is returned itself.
at::Tensor dense(const at::Tensor& weight);

}  // namespace torchsmash
