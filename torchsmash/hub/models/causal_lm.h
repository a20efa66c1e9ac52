#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "torchsmash/model/autoregressive.h"

namespace torchsmash::hub {

/// The keys and values of the tokens so far, for one batch of sequences on one model.
/// A copy can go on independently.
class KvCache {
 public:
  /// Tokens in each sequence.
  int64_t length() const { return length_; }

 private:
  friend class CausalLm;
  friend class Attention;

  /// [batch, heads, capacity, head size], of which the first `length_` positions count.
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
  at::Tensor constant_;  ///< The model's, on a GPU.
  at::Tensor position_;  ///< While a CUDA graph is captured: `length_`, on the GPU.
};

/// A decoder-only language model: an ordinary module, with the parameter names of transformers.
class CausalLm : public torch::nn::Module, public Autoregressive {
 public:
  /// Logits [batch, tokens, vocabulary] for int64 ids [batch, tokens].
  at::Tensor forward(const at::Tensor& ids);

  /// The same for ids that follow those in `cache`, which takes them in.
  at::Tensor forward(const at::Tensor& ids, KvCache& cache);

  /// Only the last position's logits, [batch, vocabulary].
  at::Tensor next_logits(const at::Tensor& ids, KvCache& cache);

  /// On a GPU, a step of one token replays a CUDA graph.
  Step start_sequence() override;

  /// The longest sequence that the model takes.
  int64_t context_length() const { return context_length_; }
  int64_t vocabulary_size() const { return vocabulary_size_; }

 protected:
  CausalLm(std::string name, int64_t context_length, int64_t vocabulary_size)
      : Module(std::move(name)),
        context_length_(context_length),
        vocabulary_size_(vocabulary_size) {}

 private:
  class Sequence;

  /// The final states [batch, tokens, width]. `cache` may be null.
  virtual at::Tensor states(const at::Tensor& ids, KvCache* cache) = 0;
  virtual at::Tensor logits(const at::Tensor& states) = 0;

  void check(const at::Tensor& ids, const KvCache* cache) const;
  at::Tensor checked_states(const at::Tensor& ids, KvCache* cache);

  int64_t context_length_;
  int64_t vocabulary_size_;
};

}  // namespace torchsmash::hub
