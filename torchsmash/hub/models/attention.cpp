#include "torchsmash/hub/models/attention.h"

#include <ATen/ATen.h>

#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/models/layer_steps.h"
#include "torchsmash/hub/models/load_options.h"
#include "torchsmash/weights/packed/cpu_attention.h"

namespace torchsmash::hub {
namespace {

constexpr int64_t kTokenAxis = 2;

/// A single token attends to every key, so the query heads that share a KV head can be treated as a
/// sequence of queries.
at::Tensor attend_one(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                      const std::optional<at::Tensor>& mask = {}) {
  const at::Tensor grouped = queries.view({queries.size(0), keys.size(1), -1, keys.size(3)});
  return at::scaled_dot_product_attention(grouped, keys, values, mask)
      .reshape({queries.size(0), 1, -1});
}

std::optional<CacheQuantizer> quantizer_for(const at::Tensor& keys, int bits) {
  if (bits == kFloatCache) return std::nullopt;
  return CacheQuantizer(keys.size(3), bits);
}

}  // namespace

void check_ids(const at::Tensor& ids, int64_t cached, int64_t context_length,
               int64_t vocabulary_size) {
  if (ids.dim() != 2 || ids.numel() == 0 || ids.is_floating_point()) {
    fail("token ids must be integers of shape [batch, tokens], not {} of shape {}",
         c10::toString(ids.scalar_type()), ids.sizes().vec());
  }
  const int64_t length = ids.size(1) + cached;
  if (length > context_length) {
    fail("{} tokens are more than the model's context of {}", length, context_length);
  }
  const auto [least, most] = ids.aminmax();
  if (least.item<int64_t>() < 0 || most.item<int64_t>() >= vocabulary_size) {
    fail("token ids run from {} to {}, but the vocabulary has {}", least.item<int64_t>(),
         most.item<int64_t>(), vocabulary_size);
  }
}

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
                                      const at::Tensor& values, const KvCache::Layer& stored,
                                      int64_t window) {
  const at::Tensor& position = cache_->position_;
  stored.keys.index_copy_(kTokenAxis, position, keys.transpose(1, 2));
  stored.values.index_copy_(kTokenAxis, position, values.transpose(1, 2));
  at::Tensor& mask = masks_[window];
  if (!mask.defined()) {
    const int64_t capacity = stored.keys.size(kTokenAxis);
    const at::Tensor slots = at::arange(capacity, position.options());
    mask = queries.new_zeros({1, 1, 1, capacity}).masked_fill_(slots > position, -INFINITY);
    if (window < capacity) mask.masked_fill_(slots <= position - window, -INFINITY);
  }
  return attend_one(queries, stored.keys, stored.values, mask);
}

at::Tensor Attention::attend(const at::Tensor& queries, const at::Tensor& keys,
                             const at::Tensor& values, int64_t window) {
  const int64_t tokens = queries.size(1);
  const size_t layer = layer_++;
  if (cache_ != nullptr && cache_->position_.defined())
    return attend_in_graph(queries, keys, values, cache_->layers_[layer], window);
  const std::optional<CacheQuantizer> quantizer = quantizer_for(keys, bits_);
  at::Tensor k = quantizer ? quantizer->encode(keys) : keys;
  at::Tensor v = quantizer ? quantizer->encode(values) : values;
  if (cache_ != nullptr && layer == 0) cache_->reserve(layers_, k);
  const KvCache::Layer* const stored = cache_ == nullptr ? nullptr : &cache_->layers_[layer];
  const kernels::Range seen = {std::max<int64_t>(0, start() + 1 - window), start() + tokens};
  if (stored != nullptr && tokens == 1 && takes_fused_steps(queries) &&
      (quantizer || (takes_fused_steps(k) && takes_fused_steps(v)))) {
    store_token(k, start(), stored->keys);
    store_token(v, start(), stored->values);
    return quantizer ? quantizer->attend_token(queries, stored->keys, stored->values, seen)
                     : attend_token(queries, stored->keys, stored->values, seen);
  }
  const auto all_seen = [&](const at::Tensor& exact, const at::Tensor& fresh,
                            const at::Tensor* store) {
    at::Tensor all = fresh.transpose(1, 2);
    if (store != nullptr) {
      store->slice(kTokenAxis, start(), seen.end).copy_(all);
      all = store->slice(kTokenAxis, seen.begin, seen.end);
    }
    if (!quantizer) return all;
    all = quantizer->decode(all).type_as(exact);
    // Gradients pass straight through the rounding.
    if (store == nullptr && exact.requires_grad())
      all = all + (exact - exact.detach()).transpose(1, 2);
    return all;
  };
  k = all_seen(keys, k, stored == nullptr ? nullptr : &stored->keys);
  v = all_seen(values, v, stored == nullptr ? nullptr : &stored->values);
  if (tokens == 1) return attend_one(queries, k, v);
  std::optional<at::Tensor> visible;
  if (start() > 0 || tokens > window) {
    const int64_t earlier = start() - seen.begin;
    visible = at::ones({tokens, k.size(kTokenAxis)}, k.options().dtype(at::kBool)).tril_(earlier);
    if (seen.end > window) visible->triu_(earlier + 1 - window);
  }
  return at::scaled_dot_product_attention(queries.transpose(1, 2), k, v, visible, /*dropout_p=*/0,
                                          /*is_causal=*/!visible, /*scale=*/std::nullopt,
                                          /*enable_gqa=*/true)
      .transpose(1, 2)
      .flatten(2);
}

void Attention::finish(int64_t tokens) const {
  if (cache_ != nullptr) cache_->length_ += tokens;
}

CrossAttention::CrossAttention(const at::Tensor& keys, const at::Tensor& values, int bits)
    : quantizer_(keys.requires_grad() ? std::nullopt : quantizer_for(keys, bits)),
      keys_((quantizer_ ? quantizer_->encode(keys) : keys).transpose(1, 2).contiguous()),
      values_((quantizer_ ? quantizer_->encode(values) : values).transpose(1, 2).contiguous()) {}

CrossAttention::CrossAttention(const std::vector<CrossAttention>& parts)
    : CrossAttention(parts.front()) {
  if (parts.size() == 1) return;
  keys_ = at::cat(c10::fmap(parts, [](const CrossAttention& part) { return part.keys_; }));
  values_ = at::cat(c10::fmap(parts, [](const CrossAttention& part) { return part.values_; }));
}

at::Tensor CrossAttention::attend(const at::Tensor& queries) const {
  constexpr int64_t kFewQueries = 16;
  const int64_t batch = keys_.size(0);
  const at::Tensor by_head =
      queries.reshape({batch, -1, queries.size(2), queries.size(3)}).transpose(1, 2);
  at::Tensor result;
  if (by_head.size(2) <= kFewQueries && takes_fused_steps(queries)) {
    // A sequence's queries take the place of the query heads that share a KV head.
    const at::Tensor sharing = by_head.contiguous().view({batch, 1, -1, queries.size(3)});
    const kernels::Range all = {0, keys_.size(kTokenAxis)};
    result = (quantizer_ ? quantizer_->attend_token(sharing, keys_, values_, all)
                         : attend_token(sharing, keys_, values_, all))
                 .view(by_head.sizes());
  } else {
    const auto floats = [&](const at::Tensor& x) {
      return quantizer_ ? quantizer_->decode(x).type_as(queries) : x;
    };
    result = at::scaled_dot_product_attention(by_head, floats(keys_), floats(values_));
  }
  return result.transpose(1, 2).reshape({queries.size(0), queries.size(1), -1});
}

void CrossAttention::select(const at::Tensor& sequences) {
  for (at::Tensor* store : {&keys_, &values_})
    *store = store->index_select(0, sequences.to(store->device()));
}

at::Tensor attend_to_all(const at::Tensor& queries, const at::Tensor& keys,
                         const at::Tensor& values, int bits) {
  const at::Tensor q = queries.transpose(1, 2);
  const at::Tensor k = keys.transpose(1, 2);
  const at::Tensor v = values.transpose(1, 2);
  const auto size = q.size(3);
  const at::Tensor result = takes_fused_steps(queries) && size % 2 == 0
                                ? attend_on_cpu({.queries = q,
                                                 .keys = k,
                                                 .values = v,
                                                 .scale = 1 / std::sqrt(static_cast<float>(size)),
                                                 .may_round = bits != kFloatCache})
                                : at::scaled_dot_product_attention(q, k, v);
  return result.transpose(1, 2).flatten(2);
}

}  // namespace torchsmash::hub
