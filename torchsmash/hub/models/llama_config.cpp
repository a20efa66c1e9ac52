#include "torchsmash/hub/models/llama_config.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"

namespace torchsmash::hub {
namespace {

struct FamilyDefaults {
  std::string_view type;
  int64_t context_length;
  int64_t kv_heads = 0;   ///< Zero stands for the number of heads.
  int64_t head_size = 0;  ///< Zero stands for an equal share of the width.
};

constexpr FamilyDefaults kFamilies[] = {{"llama", 2048},
                                        {"mistral", 131072, 8},
                                        {"qwen2", 32768},
                                        {"qwen3", 32768, 0, 128},
                                        {"gemma3_text", 131072, 4, 256}};

const FamilyDefaults& defaults_of(const std::string& type) {
  return *std::ranges::find(kFamilies, type, &FamilyDefaults::type);
}

int64_t or_if_zero(int64_t value, int64_t otherwise) { return value == 0 ? otherwise : value; }

/// Returns whether each block has a sliding window.
std::vector<bool> sliding_blocks(const Settings& settings, const std::string& type) {
  std::vector<bool> slides(settings.size("num_hidden_layers"));
  const bool is_qwen = type.starts_with("qwen");
  if (type == "llama" || settings.is_null("sliding_window") ||
      (is_qwen && !settings.flag("use_sliding_window", false)))
    return slides;
  const std::vector<std::string> kinds = settings.texts("layer_types");
  if (settings.has("layer_types") &&
      (kinds.size() != slides.size() || std::ranges::any_of(kinds, [](const std::string& kind) {
         return kind != "sliding_attention" && kind != "full_attention";
       })))
    settings.refuse("layer_types", "sliding_attention or full_attention for each layer");
  for (int64_t i = 0; i < std::ssize(slides); ++i) {
    slides[i] =
        !kinds.empty() ? kinds[i] == "sliding_attention"
        : is_qwen ? i >= settings.integer("max_window_layers", 28)
                  : type == "mistral" || (i + 1) % settings.size("sliding_window_pattern", 6) != 0;
  }
  return slides;
}

std::vector<Rotary> rotaries_of(const Settings& settings, const LlamaConfig& config) {
  const auto rotary = [&](const Settings& rope, const char* base_key, double base) {
    return Rotary(rope, config.head_size, settings.number(base_key, base), config.context_length);
  };
  const Settings all = settings.section("rope_parameters");
  const Settings usual = settings.has("rope_scaling") ? settings.section("rope_scaling")
                         : config.is_gemma            ? all.section("full_attention")
                                                      : all;
  if (!config.is_gemma) return {rotary(usual, "rope_theta", 1e4)};
  return {rotary(usual, "rope_theta", 1e6),
          rotary(all.section("sliding_attention"), "rope_local_base_freq", 1e4)};
}

void add_rope_scaling(const LlamaConfig& config, GgufSettings& gguf) {
  const Rotary& rotary = config.rotaries[0];
  if (rotary.type == "default") return;
  if (gguf.architecture == "llama" && rotary.type != "yarn") {
    gguf.rope_factors = rotary.plain / rotary.frequencies;
    return;
  }
  if (rotary.type == "llama3" || !rotary.has_usual_yarn ||
      (config.is_gemma && rotary.type == "yarn"))
    fail("llama.cpp scales the rotary embedding of no {} model in this way", config.type);
  gguf.values.insert(gguf.values.end(),
                     {{"rope.scaling.type", rotary.type}, {"rope.scaling.factor", rotary.factor}});
  if (rotary.type == "yarn")
    gguf.values.emplace_back("rope.scaling.original_context_length", rotary.original_context);
}

void add_gemma_settings(const LlamaConfig& config, GgufSettings& gguf) {
  // llama.cpp tells Gemma 3 27B, which scales its queries by another size, by its depth.
  const auto size = static_cast<double>(config.windows.size() == 62 ? config.width / config.heads
                                                                    : config.head_size);
  if (config.query_gain != std::sqrt(static_cast<double>(config.head_size) / size))
    fail("llama.cpp would take this model's query_pre_attn_scalar to be {}", size);
  const auto period =
      std::ranges::find(config.rotary_of_block, 0) - config.rotary_of_block.begin() + 1;
  for (int64_t i = 0; i < std::ssize(config.windows); ++i) {
    if ((config.rotary_of_block[i] == 0) != ((i + 1) % period == 0))
      fail("llama.cpp runs no gemma3_text model whose layer_types do not repeat evenly");
  }
  if (config.rotaries[1].type != "default")
    fail("llama.cpp does not scale the rotary embedding of sliding layers");
  gguf.values.insert(gguf.values.end(),
                     {{"attention.sliding_window", std::ranges::min(config.windows)},
                      {"attention.sliding_window_pattern", int64_t{period}},
                      {"rope.freq_base_swa", config.rotaries[1].base},
                      {"final_logit_softcapping", config.logit_cap}});
  gguf.norm_offset = 1;
}

}  // namespace

LlamaConfig::LlamaConfig(const Settings& settings)
    : type(settings.text("model_type")),
      is_gemma(type == "gemma3_text"),
      context_length(settings.size("max_position_embeddings", defaults_of(type).context_length)),
      vocabulary_size(settings.size("vocab_size")),
      width(settings.size("hidden_size")),
      inner(settings.size("intermediate_size")),
      heads(settings.size("num_attention_heads")),
      kv_heads(settings.size("num_key_value_heads", or_if_zero(defaults_of(type).kv_heads, heads))),
      head_size(settings.size("head_dim", or_if_zero(defaults_of(type).head_size, width / heads))),
      epsilon(settings.number("rms_norm_eps", 1e-6)),
      is_tied(settings.flag("tie_word_embeddings", is_gemma)),
      output_bias(type != "qwen2" && type != "mistral" && settings.flag("attention_bias", false)),
      qkv_bias(type == "qwen2" || output_bias),
      mlp_bias(type == "llama" && settings.flag("mlp_bias", false)),
      normalizes_heads(is_gemma || type == "qwen3") {
  settings.require(is_gemma ? "hidden_activation" : "hidden_act",
                   is_gemma ? "gelu_pytorch_tanh" : "silu");
  settings.require("rope_interleaved", false);
  settings.require("use_bidirectional_attention", false);
  settings.require("attn_logit_softcapping", nullptr);
  settings.require("partial_rotary_factor", 1);
  if (heads % kv_heads != 0)
    fail("config.json: num_attention_heads {} is no multiple of num_key_value_heads {}", heads,
         kv_heads);
  if (head_size == 0 || head_size % 2 != 0)
    fail("config.json: RoPE cannot be applied to heads of size {}", head_size);
  if (is_gemma) {
    query_gain =
        std::sqrt(static_cast<double>(head_size) / settings.number("query_pre_attn_scalar", 256));
    logit_cap = settings.number("final_logit_softcapping", 0);
  }
  rotaries = rotaries_of(settings, *this);
  for (const bool slides : sliding_blocks(settings, type)) {
    windows.push_back(slides ? std::min(context_length, settings.size("sliding_window", 4096))
                             : context_length);
    rotary_of_block.push_back(slides && is_gemma ? 1 : 0);
  }
}

GgufSettings llama_in_gguf(const Settings& settings) {
  const LlamaConfig config(settings);
  if (config.type == "qwen2" && config.heads * config.head_size != config.width)
    fail("llama.cpp runs no qwen2 model whose heads do not add up to its hidden_size");
  if (config.normalizes_heads && config.qkv_bias)
    fail("llama.cpp runs no {} model with attention_bias", config.type);
  const bool is_llama = config.type == "llama" || config.type == "mistral";
  // llama.cpp ignores the others' sliding windows, so it computes the same only within them.
  const int64_t context =
      config.is_gemma ? config.context_length : std::ranges::min(config.windows);
  GgufSettings gguf{.architecture = is_llama          ? "llama"
                                    : config.is_gemma ? "gemma3"
                                                      : config.type,
                    .values = {{"context_length", context},
                               {"embedding_length", config.width},
                               {"feed_forward_length", config.inner},
                               {"block_count", std::ssize(config.windows)},
                               {"attention.head_count", config.heads},
                               {"attention.head_count_kv", config.kv_heads},
                               {"attention.key_length", config.head_size},
                               {"attention.value_length", config.head_size},
                               {"rope.dimension_count", config.head_size},
                               {"attention.layer_norm_rms_epsilon", config.epsilon},
                               {"rope.freq_base", config.rotaries[0].base}},
                    .interleaved_head_size = is_llama ? config.head_size : 0};
  if (context < config.context_length)
    gguf.warning =
        fmt::format("llama.cpp has no sliding window for it, so its context is {} tokens", context);
  add_rope_scaling(config, gguf);
  if (config.is_gemma) add_gemma_settings(config, gguf);
  return gguf;
}

}  // namespace torchsmash::hub
