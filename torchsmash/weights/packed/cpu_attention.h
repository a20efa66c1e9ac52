#pragma once

#include <ATen/core/Tensor.h>

namespace torchsmash {

/// The operands of scaled dot-product attention, as float32 [batch, heads, positions, size] whose
/// last axis is contiguous and even. The keys and values may have a divisor of the queries' heads.
struct Attention {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  at::Tensor
      mask;  ///< Undefined, or bool or float32 [batch, heads, queries, keys] with any strides.
  float scale = 1;  ///< Must be positive.
  bool is_causal = false;
  bool may_round = false;  ///< To int16, where that loses less than int8 activations do.
};

/// Returns [batch, heads, queries, size], with the heads of each query next to each other in
/// memory.
at::Tensor attend_on_cpu(const Attention& attention);

}  // namespace torchsmash
