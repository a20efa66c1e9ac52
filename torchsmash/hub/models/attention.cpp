#include "torchsmash/hub/models/attention.h"

#include <ATen/ATen.h>

#include <bit>
#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/models/layer_steps.h"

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
    // On a GPU each capacity needs its own CUDA graph, which reads the unused slots too.
    const int64_t capacity = fresh.is_cpu()
                                 ? std::max({length, 2 * start, int64_t{64}})
                                 : static_cast<int64_t>(std::bit_ceil<uint64_t>(length + 128));
    const at::Tensor larger =
        fresh.new_empty({fresh.size(0), fresh.size(1), capacity, fresh.size(3)});
    if (!fresh.is_cpu()) larger.zero_();
    if (start > 0) larger.slice(kTokenAxis, 0, start).copy_(store.slice(kTokenAxis, 0, start));
    store = larger;
  }
  store.slice(kTokenAxis, start, length).copy_(fresh);
  return store.slice(kTokenAxis, 0, length);
}

/// Returns whether `store_token` can write `token` at `position`.
bool has_room(const at::Tensor& store, int64_t position, const at::Tensor& token) {
  return position > 0 && store.defined() && takes_fused_steps(store) && takes_fused_steps(token) &&
         store.size(0) == token.size(0) && store.size(1) == token.size(2) &&
         store.size(kTokenAxis) > position && store.size(3) == token.size(3);
}

/// A single token attends to every key, so the query heads that share a KV head can be treated as a
/// sequence of queries.
at::Tensor attend_one(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                      const std::optional<at::Tensor>& mask = {}) {
  const at::Tensor grouped = queries.view({queries.size(0), keys.size(1), -1, keys.size(3)});
  return at::scaled_dot_product_attention(grouped, keys, values, mask)
      .reshape({queries.size(0), 1, -1});
}

}  // namespace

at::Tensor Attention::positions(const at::Tensor& ids) const {
  if (cache_ != nullptr && cache_->position_.defined()) return cache_->position_;
  return at::arange(start(), start() + ids.size(1), ids.options());
}

at::Tensor Attention::on_device(const at::Tensor& constant, at::Device device) const {
  if (cache_ == nullptr || device.is_cpu()) return constant.to(device);
  if (!cache_->constant_.defined() || cache_->constant_.device() != device)
    cache_->constant_ = constant.to(device);
  return cache_->constant_;
}

at::Tensor Attention::attend_in_graph(const at::Tensor& queries, const at::Tensor& keys,
                                      const at::Tensor& values, const KvCache::Layer& stored) {
  const at::Tensor& position = cache_->position_;
  stored.keys.index_copy_(kTokenAxis, position, keys.transpose(1, 2));
  stored.values.index_copy_(kTokenAxis, position, values.transpose(1, 2));
  if (!mask_.defined()) {
    const int64_t capacity = stored.keys.size(kTokenAxis);
    mask_ = queries.new_zeros({1, 1, 1, capacity})
                .masked_fill_(at::arange(capacity, position.options()) > position, -INFINITY);
  }
  return attend_one(queries, stored.keys, stored.values, mask_);
}

at::Tensor Attention::attend(const at::Tensor& queries, const at::Tensor& keys,
                             const at::Tensor& values) {
  const int64_t batch = queries.size(0);
  const int64_t tokens = queries.size(1);
  if (cache_ != nullptr && cache_->layers_.size() == layer_) cache_->layers_.emplace_back();
  KvCache::Layer* const stored = cache_ == nullptr ? nullptr : &cache_->layers_[layer_++];
  if (stored != nullptr && cache_->position_.defined())
    return attend_in_graph(queries, keys, values, *stored);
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
  if (tokens == 1) return attend_one(queries, k, v);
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
