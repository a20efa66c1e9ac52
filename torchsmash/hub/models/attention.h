#pragma once

#include <map>
#include <optional>

#include "torchsmash/hub/models/kv_cache.h"
#include "torchsmash/hub/models/quantized_cache.h"

namespace torchsmash::hub {

/// Throws unless a decoder can take `ids` [batch, tokens] after `cached` tokens.
void check_ids(const at::Tensor& ids, int64_t cached, int64_t context_length,
               int64_t vocabulary_size);

// Queries, keys and values are [batch, tokens, heads, head size], and results are [batch, tokens,
// heads * head size]. `bits` is `LoadOptions::kv_bits`.

/// Causal attention for the layers of one forward pass, which must call it in order.
class Attention {
 public:
  /// `cache` may be null. Keys and values are then still rounded as a cache would round them.
  Attention(KvCache* cache, size_t layers, int bits)
      : cache_(cache), layers_(layers), bits_(bits) {}

  /// Returns the position ids for the tokens `ids` [batch, tokens], on their device.
  at::Tensor positions(const at::Tensor& ids) const;

  /// Returns the model's single constant, the RoPE frequencies, on `device`. The KV cache keeps the
  /// copy, because a CUDA graph cannot upload it.
  at::Tensor on_device(const at::Tensor& constant, at::Device device) const;

  static constexpr int64_t kNoWindow = INT32_MAX;

  /// Keys and values may have fewer heads than queries (grouped-query attention). A token sees the
  /// last `window` tokens, itself included.
  at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                    int64_t window = kNoWindow);

  /// Counts the pass's tokens as cached. A pass that fails before this leaves the cache valid.
  void finish(int64_t tokens) const;

 private:
  int64_t start() const { return cache_ == nullptr ? 0 : cache_->length(); }

  at::Tensor attend_in_graph(const at::Tensor& queries, const at::Tensor& keys,
                             const at::Tensor& values, const KvCache::Layer& stored,
                             int64_t window);

  KvCache* cache_;
  size_t layers_;
  int bits_;
  /// For each window, masks the other cache slots with -infinity in a CUDA graph.
  std::map<int64_t, at::Tensor> masks_;
  size_t layer_ = 0;
};

/// The keys and values of an encoder's states, which one layer of a decoder attends to.
class CrossAttention {
 public:
  CrossAttention(const at::Tensor& keys, const at::Tensor& values, int bits);

  /// Joins one or more batches.
  explicit CrossAttention(const std::vector<CrossAttention>& parts);

  /// The queries may have several consecutive sequences for each of the encoder's, as beams are.
  at::Tensor attend(const at::Tensor& queries) const;

  /// Keeps these of the encoder's sequences.
  void select(const at::Tensor& sequences);

 private:
  std::optional<CacheQuantizer> quantizer_;
  at::Tensor keys_;  ///< These two are laid out as in a `KvCache`.
  at::Tensor values_;
};

/// Attention in which each token sees all. With fewer `bits` than a float's, it may run in int16.
at::Tensor attend_to_all(const at::Tensor& queries, const at::Tensor& keys,
                         const at::Tensor& values, int bits);

}  // namespace torchsmash::hub
