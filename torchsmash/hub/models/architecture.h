// From a `config.json` to a module whose weights are still to be loaded.
#pragma once

#include <map>
#include <memory>
#include <variant>

#include "torchsmash/hub/models/causal_lm.h"
#include "torchsmash/hub/models/settings.h"

namespace torchsmash::hub {

/// A model's settings as llama.cpp wants them.
struct GgufSettings {
  /// In order, by their keys without the architecture's prefix.
  std::vector<std::pair<std::string, std::variant<int64_t, double>>> values;
  at::Tensor rope_factors = {};  ///< Undefined unless RoPE is scaled.

  /// If not zero, llama.cpp rotates neighbours in each head of this size of `q_proj` and `k_proj`,
  /// where transformers pairs the halves of a head.
  int64_t interleaved_head_size = 0;
};

/// All that depends on a config's `model_type`.
struct Architecture {
  std::string model_type;
  std::shared_ptr<CausalLm> (*build)(const Settings& config);
  std::string layers_key;     ///< The config's key for the number of blocks.
  std::string mlp_width_key;  ///< Its key for the width of the MLPs.
  std::string
      mlp_width_tensor;  ///< The end of the name of a tensor whose first axis has that width.
  std::string rms_norm_tensor =
      {};  ///< The end of the names of its RMSNorms' weights, if it has any.
  std::string transposed_layers = {};  ///< A part of the names of layers that are stored [in, out].
  std::map<std::string, std::string> gguf_modules;  ///< llama.cpp's name for each module.
  GgufSettings (*gguf_settings)(const Settings& config);
};

/// Throws for a `model_type` that has none.
const Architecture& architecture_of(const Settings& config);

Architecture gpt2_architecture();
Architecture llama_architecture(std::string model_type);

/// Touches no memory for weights.
std::shared_ptr<CausalLm> build_network(const Settings& config);

/// Turns states into logits, with a weight of its own or with the embedding's.
struct Head : torch::nn::Module {
  Head(const at::Tensor& embedding, bool tied)
      : weight(register_parameter("weight", tied ? embedding : at::empty_like(embedding))) {}

  at::Tensor forward(const at::Tensor& states) const { return at::linear(states, weight); }

  at::Tensor weight;
};

}  // namespace torchsmash::hub
