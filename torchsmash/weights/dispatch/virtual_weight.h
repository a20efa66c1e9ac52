// Changes what a weight is, in place, so that every module that holds it follows.
// No other thread may use the weight during the change.
#pragma once

#include <ATen/core/Tensor.h>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// Makes `weight` read as zero wherever `keep`, of the same shape, is zero. The hidden values are
/// kept, and only the kept ones get gradients. A second mask adds to the first.
void mask(const at::Tensor& weight, const at::Tensor& keep);

/// Takes the mask off, if there is one, so that the hidden values show again.
void unmask(const at::Tensor& weight);

/// Replaces the values of `weight`, and any mask, by `compressed`. The float storage is freed,
/// the gradient is dropped, and the weight is read-only from then on.
void pack(const at::Tensor& weight, const CompressedWeight& compressed);

/// Makes a packed weight an ordinary tensor of its dequantized values. Others stay as they are.
/// It requires gradients if it did before it was packed.
void unpack(const at::Tensor& weight);

/// Throws if unpacking would drop input thresholds, an input range or an output bias.
void check_can_unpack(const at::Tensor& weight, std::string_view name);

bool is_packed(const at::Tensor& weight);

/// The values that `weight` reads as, in an ordinary tensor. An ordinary one is returned itself.
at::Tensor dense(const at::Tensor& weight);

}  // namespace torchsmash
