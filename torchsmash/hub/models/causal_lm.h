#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <string>
#include <utility>

#include "torchsmash/hub/models/kv_cache.h"
#include "torchsmash/hub/models/load_options.h"
#include "torchsmash/model/autoregressive.h"

namespace torchsmash::hub {

class Attention;
class LanguageModel;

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

  /// Returns `LoadOptions::kv_bits`. A call without a cache rounds its keys and values alike.
  int kv_bits() const { return kv_bits_; }

 protected:
  CausalLm(std::string name, size_t layers, int64_t context_length, int64_t vocabulary_size)
      : Module(std::move(name)),
        layers_(layers),
        context_length_(context_length),
        vocabulary_size_(vocabulary_size) {}

 private:
  friend LanguageModel load_language_model(const std::string&, const LoadOptions&);
  class Sequence;

  /// Returns the final hidden states [batch, tokens, width].
  virtual at::Tensor states(const at::Tensor& ids, Attention& attention) = 0;
  virtual at::Tensor logits(const at::Tensor& states) = 0;

  void check(const at::Tensor& ids, const KvCache* cache) const;
  at::Tensor checked_states(const at::Tensor& ids, KvCache* cache);

  size_t layers_;
  int64_t context_length_;
  int64_t vocabulary_size_;
  int kv_bits_ = kFloatCache;
};

}  // namespace torchsmash::hub
