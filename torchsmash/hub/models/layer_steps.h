// The ops between a language model's matmuls, each fused into one call of a CPU kernel.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchsmash::hub {

/// Returns whether the functions below accept `tensor`. It must be plain contiguous float32 on the
/// CPU, and no autograd, tracer or profiler may be recording the ops that they replace.
bool takes_fused_steps(const at::Tensor& tensor);

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, float epsilon);

/// Applies RoPE in place to `x` [batch, tokens, heads, head size]. `cosines` and `sines` have head
/// size / 2 values for each token.
void fused_rope(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines);

/// Computes the SwiGLU activation `x = silu(x) * other` in place.
void fused_silu_product(const at::Tensor& x, const at::Tensor& other);

/// Writes one token's keys or values [batch, 1, heads, head size] into a KV cache tensor [batch,
/// heads, capacity, head size].
void store_token(const at::Tensor& token, int64_t position, const at::Tensor& store);

/// Computes attention for one token's queries over the first `length` positions of the KV cache.
at::Tensor attend_token(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        int64_t length);

}  // namespace torchsmash::hub
