// These functions mask or pack a weight in place, so that every module that holds it sees the
// change. No other thread may use the weight during the change.
#pragma once

#include <ATen/core/Tensor.h>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// Applies a pruning mask: `weight` reads as zero wherever `keep`, of the same shape, is zero. The
/// masked values are preserved, but get no gradients. A second mask combines with the first.
void mask(const at::Tensor& weight, const at::Tensor& keep);

/// Removes the mask, if there is one, which restores the masked values.
void unmask(const at::Tensor& weight);

/// Replaces the values of `weight`, and any mask, by `compressed`. The float storage is freed,
/// the gradient is dropped, and the weight is read-only from then on.
void pack(const at::Tensor& weight, const CompressedWeight& compressed);

/// Dequantizes a packed weight into an ordinary tensor, which requires gradients if it did before
/// it was packed. Any other weight is unchanged.
void unpack(const at::Tensor& weight);

/// Throws if unpacking would drop input thresholds, static activation quantization or an output
/// bias.
void check_can_unpack(const at::Tensor& weight, std::string_view name);

bool is_packed(const at::Tensor& weight);

/// Returns the effective values of `weight` as an ordinary tensor. An ordinary tensor is returned
/// as it is.
at::Tensor dense(const at::Tensor& weight);

}  // namespace torchsmash
