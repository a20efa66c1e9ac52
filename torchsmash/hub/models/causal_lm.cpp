#include "torchsmash/hub/models/causal_lm.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/hub/models/attention.h"
#include "torchsmash/runtime/cuda_graphs.h"

namespace torchsmash::hub {

namespace {

/// Returns the device of the first parameter, without listing all the parameters.
std::optional<at::Device> first_device(const torch::nn::Module& module) {
  for (const at::Tensor& parameter : module.parameters(/*recurse=*/false))
    return parameter.device();
  for (const auto& child : module.children()) {
    if (const auto device = first_device(*child)) return device;
  }
  return std::nullopt;
}

}  // namespace

at::Tensor CausalLm::forward(const at::Tensor& ids) { return logits(checked_states(ids, nullptr)); }

at::Tensor CausalLm::forward(const at::Tensor& ids, KvCache& cache) {
  return logits(checked_states(ids, &cache));
}

at::Tensor CausalLm::next_logits(const at::Tensor& ids, KvCache& cache) {
  return logits(checked_states(ids, &cache).select(1, -1));
}

class CausalLm::Sequence {
 public:
  explicit Sequence(CausalLm& model) : model_(model) {}

  /// A CUDA graph is bound to its cache's addresses, so a copy starts without graphs.
  Sequence(const Sequence& other) : model_(other.model_), cache_(other.cache_) {}
  Sequence& operator=(const Sequence&) = delete;

  at::Tensor operator()(const at::Tensor& ids) {
    const c10::InferenceMode inference;
    if (!fits_graph(ids)) {
      graphs_.reset();  // The cache may be reallocated.
      return model_.next_logits(ids, cache_);
    }
    model_.check(ids, &cache_);
    if (!graphs_) {
      graphs_.emplace(
          [this](std::vector<at::Tensor>& inputs) { return step(inputs[0], inputs[1]); },
          tensors_of(model_), /*may_wait=*/false);
    }
    const auto longs = cache_.layers_[0].keys.options().dtype(at::kLong);
    at::Tensor result =
        graphs_->run({ids.to(longs), at::full({1}, cache_.length_, longs)}).toTensor();
    ++cache_.length_;
    return result;
  }

 private:
  bool fits_graph(const at::Tensor& ids) const {
    if (cache_.length_ == 0 || cache_.layers_.empty()) return false;
    const at::Tensor& keys = cache_.layers_[0].keys;
    return keys.is_cuda() && has_cuda_backend() && cache_.length_ < keys.size(2) &&
           ids.sizes().equals({keys.size(0), 1});
  }

  at::Tensor step(const at::Tensor& ids, const at::Tensor& position) {
    const c10::InferenceMode inference;
    cache_.position_ = position;
    const auto forget = c10::make_scope_exit([&] { cache_.position_.reset(); });
    Attention attention(&cache_, model_.layers_, model_.kv_bits_);
    return model_.logits(model_.states(ids, attention).select(1, -1));
  }

  CausalLm& model_;
  KvCache cache_;
  std::optional<CudaGraphs> graphs_;
};

Autoregressive::Step CausalLm::start_sequence() { return Sequence(*this); }

void CausalLm::check(const at::Tensor& ids, const KvCache* cache) const {
  check_ids(ids, cache == nullptr ? 0 : cache->length_, context_length_, vocabulary_size_);
}

at::Tensor CausalLm::checked_states(const at::Tensor& ids, KvCache* cache) {
  check(ids, cache);
  Attention attention(cache, layers_, kv_bits_);
  at::Tensor result = states(ids.to(first_device(*this).value_or(ids.device())), attention);
  attention.finish(ids.size(1));
  return result;
}

}  // namespace torchsmash::hub
