#include "torchsmash/hub/attention.h"

#include <ATen/ATen.h>

#include "torchsmash/fail.h"
#include "torchsmash/hub/layer_steps.h"

namespace torchsmash::hub {
namespace {

constexpr int64_t kTokenAxis = 2;

/// Puts `fresh` after the first `start` positions of `store`, and returns them all.
at::Tensor append(at::Tensor& store, int64_t start, const at::Tensor& fresh) {
  const int64_t length = start + fresh.size(kTokenAxis);
  if (start > 0 && (!store.defined() || store.size(0) != fresh.size(0))) {
    fail("the KV cache was filled by another model, or with another batch size");
  }
  if (start == 0 || store.size(kTokenAxis) < length) {
    constexpr int64_t kLeastCapacity = 64;
    const int64_t capacity = std::max({length, 2 * start, kLeastCapacity});
    const at::Tensor larger =
        fresh.new_empty({fresh.size(0), fresh.size(1), capacity, fresh.size(3)});
    if (start > 0) larger.slice(kTokenAxis, 0, start).copy_(store.slice(kTokenAxis, 0, start));
    store = larger;
  }
  store.slice(kTokenAxis, start, length).copy_(fresh);
  return store.slice(kTokenAxis, 0, length);
}

/// Whether `store_token` can put `token` at `position`.
bool has_room(const at::Tensor& store, int64_t position, const at::Tensor& token) {
  return position > 0 && store.defined() && takes_fused_steps(store) && takes_fused_steps(token) &&
         store.size(0) == token.size(0) && store.size(1) == token.size(2) &&
         store.size(kTokenAxis) > position && store.size(3) == token.size(3);
}

}  // namespace

at::Tensor Attention::attend(const at::Tensor& queries, const at::Tensor& keys,
                             const at::Tensor& values) {
  const int64_t batch = queries.size(0);
  const int64_t tokens = queries.size(1);
  if (cache_ != nullptr && cache_->layers_.size() == layer_) cache_->layers_.emplace_back();
  KvCache::Layer* const stored = cache_ == nullptr ? nullptr : &cache_->layers_[layer_++];
  if (stored != nullptr && tokens == 1 && takes_fused_steps(queries) &&
      has_room(stored->keys, start(), keys) && has_room(stored->values, start(), values)) {
    store_token(keys, start(), stored->keys);
    store_token(values, start(), stored->values);
    return attend_token(queries, stored->keys, stored->values, start() + 1);
  }
  at::Tensor k = keys.transpose(1, 2);
  at::Tensor v = values.transpose(1, 2);
  if (stored != nullptr) {
    k = append(stored->keys, start(), k);
    v = append(stored->values, start(), v);
  }
  if (tokens == 1) {
    // One token sees every key, so the heads that share keys can pose as a sequence of queries.
    const at::Tensor grouped = queries.view({batch, k.size(1), -1, k.size(3)});
    return at::scaled_dot_product_attention(grouped, k, v).reshape({batch, 1, -1});
  }
  std::optional<at::Tensor> visible;
  if (start() > 0) {
    visible = at::ones({tokens, k.size(kTokenAxis)}, k.options().dtype(at::kBool)).tril(start());
  }
  return at::scaled_dot_product_attention(queries.transpose(1, 2), k, v, visible, /*dropout_p=*/0,
                                          /*is_causal=*/!visible, /*scale=*/std::nullopt,
                                          /*enable_gqa=*/true)
      .transpose(1, 2)
      .reshape({batch, tokens, -1});
}

}  // namespace torchsmash::hub
