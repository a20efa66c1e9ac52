// Builds a network, with its weights still to be loaded, from a `config.json`.
#pragma once

#include <map>
#include <memory>
#include <variant>

#include "torchsmash/hub/models/causal_lm.h"
#include "torchsmash/hub/models/settings.h"

namespace torchsmash::hub {

/// A model's hyperparameters in the form that llama.cpp reads.
struct GgufSettings {
  std::string architecture;
  /// The values in file order, under their keys without the architecture's prefix.
  std::vector<std::pair<std::string, std::variant<int64_t, double, std::string>>> values;
  at::Tensor rope_factors = {};  ///< Undefined unless RoPE is scaled.

  /// If this is not zero, llama.cpp's RoPE pairs adjacent channels in each `q_proj` and `k_proj`
  /// head of this size, whereas transformers pairs the two halves of a head.
  int64_t interleaved_head_size = 0;

  double norm_offset = 0;    ///< llama.cpp expects this to be added to each RMSNorm's weight.
  std::string warning = {};  ///< Says how the export differs from the model, if it does.
};

/// Describes everything that depends on a config's `model_type`.
struct Architecture {
  std::string model_type;
  std::shared_ptr<CausalLm> (*build)(const Settings& config);
  std::string layers_key;     ///< The config's key for the number of blocks.
  std::string mlp_width_key;  ///< The config's key for the MLP width.
  /// The name suffix of a tensor whose first axis has the MLP's width.
  std::string mlp_width_tensor;
  /// The name suffix of the RMSNorm weights, or empty if there are none.
  std::string rms_norm_tensor = {};
  /// A substring of the names of the layers whose weights are stored as [in, out].
  std::string transposed_layers = {};
  bool overflows_f16 = false;                       ///< Its activations can exceed 65,504.
  std::map<std::string, std::string> gguf_modules;  ///< llama.cpp's name for each module.
  GgufSettings (*gguf_settings)(const Settings& config);
};

/// Returns false for a `config.json` of transformers or timm that only those libraries can build.
bool is_implemented(const nlohmann::json& config);

/// Whisper is no `CausalLm`, so it has no `Architecture`. hub/speech builds it.
inline bool is_whisper(const Settings& config) { return config.text("model_type") == "whisper"; }

/// Looks up the config's `model_type`, and throws if it is not supported.
const Architecture& architecture_of(const Settings& config);

/// Serves as `Architecture::build` for a network that is constructed from its config.
template <typename Network>
std::shared_ptr<CausalLm> build_as(const Settings& config) {
  return std::make_shared<Network>(config);
}

Architecture gpt2_architecture();
Architecture llama_architecture(std::string model_type);

/// Runs `build`, which makes modules, without initializing their weights.
void without_initialization(c10::function_ref<void()> build);

/// Builds the network without initializing its weights, so their memory is not touched.
std::shared_ptr<CausalLm> build_network(const Settings& config);

/// The LM head, which projects hidden states to logits. Its weight may be tied to the embedding.
struct Head : torch::nn::Module {
  Head(const at::Tensor& embedding, bool tied)
      : weight(register_parameter("weight", tied ? embedding : at::empty_like(embedding))) {}

  at::Tensor forward(const at::Tensor& states) const { return at::linear(states, weight); }

  at::Tensor weight;
};

}  // namespace torchsmash::hub
