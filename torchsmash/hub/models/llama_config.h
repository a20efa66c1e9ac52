#pragma once

#include <vector>

#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/rope.h"

namespace torchsmash::hub {

/// The settings in which Llama, Mistral, Qwen2, Qwen3 and Gemma 3 differ, with transformers'
/// default for each that a config leaves out.
struct LlamaConfig {
  explicit LlamaConfig(const Settings& settings);

  std::string type;
  /// Gemma scales its embeddings, gates with GELU, also normalizes the outputs of attention and of
  /// the MLP, and stores each norm's weight minus one.
  bool is_gemma;
  int64_t context_length;
  int64_t vocabulary_size;
  int64_t width;
  int64_t inner;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  double epsilon;
  bool is_tied;
  bool output_bias = false;
  bool qkv_bias = false;
  bool mlp_bias = false;
  bool normalizes_heads = false;  ///< Whether each query and key goes through an RMSNorm.
  double query_gain = 1;          ///< It multiplies the usual `1 / sqrt(head_size)`.
  double logit_cap = 0;           ///< If positive, a tanh keeps the logits within it.

  /// For each block, how many tokens a token sees. That is `context_length` without a sliding
  /// window.
  std::vector<int64_t> windows;
  /// For each block, an index into `rotaries`. Gemma's sliding layers have a second one.
  std::vector<size_t> rotary_of_block;
  std::vector<Rotary> rotaries;
};

/// Throws if llama.cpp would compute something else.
GgufSettings llama_in_gguf(const Settings& settings);

}  // namespace torchsmash::hub
