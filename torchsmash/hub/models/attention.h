#pragma once

#include "torchsmash/hub/models/causal_lm.h"

namespace torchsmash::hub {

/// Causal attention for the layers of one forward pass, which must call it in order.
class Attention {
 public:
  /// `cache` may be null.
  explicit Attention(KvCache* cache) : cache_(cache) {}

  /// Those of the pass's tokens [batch, tokens], on their device.
  at::Tensor positions(const at::Tensor& ids) const;

  /// The model's one constant on `device`. The cache keeps it, as a CUDA graph cannot upload it.
  at::Tensor moved(const at::Tensor& constant, at::Device device) const;

  /// Takes [batch, tokens, heads, head size], where keys and values may have fewer heads than
  /// queries, and gives [batch, tokens, heads * head size].
  at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values);

 private:
  int64_t start() const { return cache_ == nullptr ? 0 : cache_->length(); }

  at::Tensor attend_in_graph(const at::Tensor& queries, const at::Tensor& keys,
                             const at::Tensor& values, const KvCache::Layer& stored);

  KvCache* cache_;
  at::Tensor mask_;  ///< In a CUDA graph: minus infinity for the places that hold no token yet.
  size_t layer_ = 0;
};

}  // namespace torchsmash::hub
