// The ops between a transformer's projections, each fused into one call of a CPU kernel.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <vector>

#include "kernels/cpu/panels.h"

namespace torchsmash::hub {

/// Returns whether the functions below accept `tensor`. It must be plain contiguous float32 on the
/// CPU, and no autograd, tracer or profiler may be recording the ops that they replace.
bool takes_fused_steps(const at::Tensor& tensor);

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, float epsilon);
at::Tensor fused_layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                            float epsilon);

/// Applies RoPE in place to `x` [batch, tokens, heads, head size]. `cosines` and `sines` have head
/// size / 2 values for each token.
void fused_rope(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines);

/// Computes the SwiGLU activation `x = silu(x) * other` in place.
void fused_silu_product(const at::Tensor& x, const at::Tensor& other);

/// Applies the exact GELU in place, and returns `x`.
at::Tensor fused_gelu(at::Tensor x);

/// Writes one token's keys or values [batch, 1, heads, head size] into a KV cache tensor [batch,
/// heads, capacity, head size] of the same type.
void store_token(const at::Tensor& token, int64_t position, const at::Tensor& store);

/// Computes attention for one token's queries over the `seen` positions of the KV cache.
at::Tensor attend_token(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        kernels::Range seen);

/// Writes the results of `count` queries that share a KV head. That head's first seen position is
/// `offset` elements into the cache's tensors.
using AttendHead = c10::function_ref<void(const float* queries, int64_t count, int64_t offset,
                                          std::vector<float>& scratch, float* y)>;

/// Does what `attend_token` does, with `attend` on LibTorch's threads.
at::Tensor for_sharing_queries(const at::Tensor& queries, const at::Tensor& keys,
                               kernels::Range seen, AttendHead attend);

}  // namespace torchsmash::hub
