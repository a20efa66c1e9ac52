#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/cache_rows.h"
#include "kernels/cpu/panels.h"

namespace torchsmash::hub {

/// Converts keys and values to and from the rows of a quantized KV cache, on the CPU.
///
/// A row holds the Hadamard rotation of its vector, which spreads the few large channels that keys
/// have. Queries get the same rotation, which leaves their products with keys as they were.
class CacheQuantizer {
 public:
  CacheQuantizer(int64_t head_size, int bits) : row_{head_size, bits} {}

  /// Turns floats [..., head size] into bytes [..., row], and back into float32.
  at::Tensor encode(const at::Tensor& vectors) const;
  at::Tensor decode(const at::Tensor& rows) const;

  /// Is `attend_token` for a cache of such rows.
  at::Tensor attend_token(const at::Tensor& queries, const at::Tensor& keys,
                          const at::Tensor& values, kernels::Range seen) const;

 private:
  /// It is its own inverse.
  void rotate(const float* x, int64_t count, float* y) const;

  kernels::CacheRow row_;
};

}  // namespace torchsmash::hub
