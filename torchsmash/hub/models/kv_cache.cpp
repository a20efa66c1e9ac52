#include "torchsmash/hub/models/kv_cache.h"

#include <algorithm>
#include <bit>

#include "torchsmash/base/fail.h"

namespace torchsmash::hub {

KvCache::Layer::Layer(const Layer& other)
    : keys(other.keys.defined() ? other.keys.clone() : other.keys),
      values(other.values.defined() ? other.values.clone() : other.values) {}

void KvCache::reserve(size_t layers, const at::Tensor& fresh) {
  const int64_t length = length_ + fresh.size(1);
  if (length_ > 0) {
    const at::Tensor& last = layers_.back().values;
    if (layers_.size() != layers || last.dtype() != fresh.dtype() ||
        last.device() != fresh.device() ||
        !last.sizes().equals({fresh.size(0), fresh.size(2), last.size(2), fresh.size(3)}))
      fail("the KV cache was filled by another model, or with another batch size");
    if (last.size(2) >= length) return;
  }
  // On a GPU each capacity needs its own CUDA graph, which reads the unused slots too.
  const int64_t capacity = fresh.is_cpu()
                               ? std::max({length, 2 * length_, int64_t{64}})
                               : static_cast<int64_t>(std::bit_ceil<uint64_t>(length + 128));
  layers_.resize(layers);
  for (Layer& layer : layers_) {
    for (at::Tensor* store : {&layer.keys, &layer.values}) {
      const at::Tensor larger =
          fresh.new_empty({fresh.size(0), fresh.size(2), capacity, fresh.size(3)});
      if (!fresh.is_cpu()) larger.zero_();
      if (length_ > 0) larger.slice(2, 0, length_).copy_(store->slice(2, 0, length_));
      *store = larger;
    }
  }
}

void KvCache::select(const at::Tensor& sequences) {
  for (Layer& layer : layers_) {
    for (at::Tensor* store : {&layer.keys, &layer.values})
      *store = store->index_select(0, sequences.to(store->device()));
  }
}

}  // namespace torchsmash::hub
