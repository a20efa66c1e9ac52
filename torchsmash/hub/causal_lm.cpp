#include "torchsmash/hub/causal_lm.h"

#include "torchsmash/fail.h"

namespace torchsmash::hub {

namespace {

/// That of the first parameter, which is found without listing them all.
std::optional<at::Device> first_device(const torch::nn::Module& module) {
  for (const at::Tensor& parameter : module.parameters(/*recurse=*/false))
    return parameter.device();
  for (const auto& child : module.children()) {
    if (const auto device = first_device(*child)) return device;
  }
  return std::nullopt;
}

}  // namespace

KvCache::Layer::Layer(const Layer& other)
    : keys(other.keys.defined() ? other.keys.clone() : other.keys),
      values(other.values.defined() ? other.values.clone() : other.values) {}

at::Tensor CausalLm::forward(const at::Tensor& ids) { return logits(checked_states(ids, nullptr)); }

at::Tensor CausalLm::forward(const at::Tensor& ids, KvCache& cache) {
  return logits(checked_states(ids, &cache));
}

at::Tensor CausalLm::next_logits(const at::Tensor& ids, KvCache& cache) {
  return logits(checked_states(ids, &cache).select(1, -1));
}

Autoregressive::Step CausalLm::start_sequence() {
  return [this, cache = KvCache()](const at::Tensor& ids) mutable {
    const c10::InferenceMode inference;
    return next_logits(ids, cache);
  };
}

at::Tensor CausalLm::checked_states(const at::Tensor& ids, KvCache* cache) {
  if (ids.dim() != 2 || ids.numel() == 0 || ids.is_floating_point()) {
    fail("token ids must be integers of shape [batch, tokens], not {} of shape {}",
         c10::toString(ids.scalar_type()), ids.sizes().vec());
  }
  const int64_t length = ids.size(1) + (cache == nullptr ? 0 : cache->length_);
  if (length > context_length_) {
    fail("{} tokens are more than the model's context of {}", length, context_length_);
  }
  const auto [least, most] = ids.aminmax();
  if (least.item<int64_t>() < 0 || most.item<int64_t>() >= vocabulary_size_) {
    fail("token ids run from {} to {}, but the vocabulary has {}", least.item<int64_t>(),
         most.item<int64_t>(), vocabulary_size_);
  }
  at::Tensor result = states(ids.to(first_device(*this).value_or(ids.device())), cache);
  if (cache != nullptr) cache->length_ = length;  // Last, so that an error leaves the cache valid.
  return result;
}

}  // namespace torchsmash::hub
