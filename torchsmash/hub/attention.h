#pragma once

#include "torchsmash/hub/causal_lm.h"

namespace torchsmash::hub {

/// Causal attention for the layers of one forward pass, which must call it in order.
class Attention {
 public:
  /// `cache` may be null.
  explicit Attention(KvCache* cache) : cache_(cache) {}

  /// The position of the pass's first token.
  int64_t start() const { return cache_ == nullptr ? 0 : cache_->length(); }

  /// Takes [batch, tokens, heads, head size], where keys and values may have fewer heads than
  /// queries, and gives [batch, tokens, heads * head size].
  at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values);

 private:
  KvCache* cache_;
  size_t layer_ = 0;
};

}  // namespace torchsmash::hub
