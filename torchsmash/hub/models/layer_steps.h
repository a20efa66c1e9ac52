// The steps between a language model's products, each as one call of a CPU kernel.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchsmash::hub {

/// Whether the functions below can take `tensor`: it is plain contiguous float32 on the CPU, and
/// neither autograd, a trace nor a profiler would miss the ops that they stand for.
bool takes_fused_steps(const at::Tensor& tensor);

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, float epsilon);

/// Changes `x` [batch, tokens, heads, head size] in place. `cosines` and `sines` have half a head's
/// size for each token.
void fused_rotation(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines);

/// `x = silu(x) * other`, in place.
void fused_silu_product(const at::Tensor& x, const at::Tensor& other);

/// Writes one token's [batch, 1, heads, head size] to a store of [batch, heads, capacity, head
/// size].
void store_token(const at::Tensor& token, int64_t position, const at::Tensor& store);

/// Attention of one token's queries to the first `length` positions of two such stores.
at::Tensor attend_token(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        int64_t length);

}  // namespace torchsmash::hub
