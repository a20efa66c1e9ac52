#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "torchsmash/model/autoregressive.h"

namespace torchsmash::hub {

/// The KV cache of one batch of sequences on one model. A copy can be continued independently.
class KvCache {
 public:
  /// Returns the number of cached tokens in each sequence.
  int64_t length() const { return length_; }

 private:
  friend class CausalLm;
  friend class Attention;

  /// Both tensors are [batch, heads, capacity, head size]. The first `length_` positions are valid.
  struct Layer {
    Layer() = default;
    Layer(const Layer& other);
    Layer(Layer&&) = default;
    Layer& operator=(const Layer& other) { return *this = Layer(other); }
    Layer& operator=(Layer&&) = default;

    at::Tensor keys;
    at::Tensor values;
  };

  std::vector<Layer> layers_;
  int64_t length_ = 0;
  at::Tensor constant_;  ///< The GPU copy of the model's RoPE frequencies.
  at::Tensor position_;  ///< Holds `length_` on the GPU during CUDA graph capture.
};

/// A decoder-only language model. It is an ordinary module, with transformers' parameter names.
class CausalLm : public torch::nn::Module, public Autoregressive {
 public:
  /// Returns logits [batch, tokens, vocabulary] for int64 ids [batch, tokens].
  at::Tensor forward(const at::Tensor& ids);

  /// Returns the logits for ids that follow those in `cache`, and appends them to the cache.
  at::Tensor forward(const at::Tensor& ids, KvCache& cache);

  /// Appends `ids` to the cache, and returns only the last position's logits [batch, vocabulary].
  at::Tensor next_logits(const at::Tensor& ids, KvCache& cache);

  /// Starts incremental decoding. On a GPU, a step of one token replays a CUDA graph.
  Step start_sequence() override;

  /// Returns the maximum sequence length.
  int64_t context_length() const { return context_length_; }
  int64_t vocabulary_size() const { return vocabulary_size_; }

 protected:
  CausalLm(std::string name, int64_t context_length, int64_t vocabulary_size)
      : Module(std::move(name)),
        context_length_(context_length),
        vocabulary_size_(vocabulary_size) {}

 private:
  class Sequence;

  /// Returns the final hidden states [batch, tokens, width]. `cache` may be null.
  virtual at::Tensor states(const at::Tensor& ids, KvCache* cache) = 0;
  virtual at::Tensor logits(const at::Tensor& states) = 0;

  void check(const at::Tensor& ids, const KvCache* cache) const;
  at::Tensor checked_states(const at::Tensor& ids, KvCache* cache);

  int64_t context_length_;
  int64_t vocabulary_size_;
};

}  // namespace torchsmash::hub
