#pragma once

#include "torchsmash/hub/models/causal_lm.h"

namespace torchsmash::hub {

/// Causal attention for the layers of one forward pass, which must call it in order.
class Attention {
 public:
  /// `cache` may be null.
  explicit Attention(KvCache* cache) : cache_(cache) {}

  /// Returns the position ids for the tokens `ids` [batch, tokens], on their device.
  at::Tensor positions(const at::Tensor& ids) const;

  /// Returns the model's single constant, the RoPE frequencies, on `device`. The KV cache keeps the
  /// copy, because a CUDA graph cannot upload it.
  at::Tensor on_device(const at::Tensor& constant, at::Device device) const;

  /// Takes [batch, tokens, heads, head size], and returns [batch, tokens, heads * head size]. Keys
  /// and values may have fewer heads than queries (grouped-query attention).
  at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values);

 private:
  int64_t start() const { return cache_ == nullptr ? 0 : cache_->length(); }

  at::Tensor attend_in_graph(const at::Tensor& queries, const at::Tensor& keys,
                             const at::Tensor& values, const KvCache::Layer& stored);

  KvCache* cache_;
  at::Tensor mask_;  ///< Masks the unused cache slots with -infinity in a CUDA graph.
  size_t layer_ = 0;
};

}  // namespace torchsmash::hub
