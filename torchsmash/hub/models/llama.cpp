// Llama, and the models that differ from it only in settings: SmolLM2 and Qwen2.
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <numbers>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/attention.h"
#include "torchsmash/hub/models/layer_steps.h"
#include "torchsmash/weights/packed/shared_input.h"

namespace torchsmash::hub {
namespace {

namespace nn = torch::nn;

struct LlamaConfig {
  explicit LlamaConfig(const Settings& settings) : config(settings) {
    config.require("hidden_act", "silu");
    config.require("use_sliding_window", false);
    config.require("rope_interleaved", false);
    if (heads % kv_heads != 0) {
      fail("config.json: num_attention_heads {} is no multiple of num_key_value_heads {}", heads,
           kv_heads);
    }
    if (head_size == 0 || head_size % 2 != 0)
      fail("config.json: RoPE cannot be applied to heads of size {}", head_size);
  }

  const Settings& config;
  int64_t width = config.size("hidden_size");
  int64_t inner = config.size("intermediate_size");
  int64_t heads = config.size("num_attention_heads");
  int64_t kv_heads = config.size("num_key_value_heads", heads);
  int64_t head_size = config.size("head_dim", width / heads);
  double epsilon = config.number("rms_norm_eps", 1e-6);
  bool is_qwen = config.choice("model_type", {"llama", "qwen2"}) == "qwen2";
  bool output_bias = !is_qwen && config.flag("attention_bias", false);
  bool qkv_bias = is_qwen || output_bias;
  bool mlp_bias = !is_qwen && config.flag("mlp_bias", false);
};

/// Holds RoPE's frequencies: the angle by which each channel pair rotates per position.
struct Rotary {
  double base = 0;
  at::Tensor plain;  ///< The frequencies before RoPE scaling.
  at::Tensor frequencies;
};

Rotary rotary_of(const Settings& config, int64_t head_size) {
  const Settings rope =
      config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  config.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  const double base = rope.number("rope_theta", config.number("rope_theta", 10000));
  const at::Tensor plain =
      at::pow(base, at::arange(0, head_size, 2, at::kFloat) / head_size).reciprocal();
  const std::string type =
      rope.choice(rope.has("rope_type") ? "rope_type" : "type", {"default", "linear", "llama3"});
  if (type == "default") return {base, plain, plain};
  const at::Tensor slowed = plain / rope.number("factor");
  if (type == "linear") return {base, plain, slowed};
  // Llama 3 scales down the frequencies that complete few turns within its original context.
  const at::Tensor turns =
      plain * rope.size("original_max_position_embeddings") / (2 * std::numbers::pi);
  const double low = rope.number("low_freq_factor");
  return {base, plain,
          at::lerp(slowed, plain,
                   ((turns - low) / (rope.number("high_freq_factor") - low)).clamp(0, 1))};
}

/// Rotary position embedding for the tokens of one pass. Channel i pairs with i + head size / 2.
class Rope {
 public:
  Rope(const at::Tensor& frequencies, const at::Tensor& positions, const at::Tensor& states) {
    const at::Tensor angles = positions.to(at::kFloat).view({-1, 1, 1, 1}) * frequencies;
    sin_ = angles.sin();
    cos_ = angles.cos().to(states.options());
    signed_sin_ = at::cat({-sin_, sin_}, -2).to(states.options());
  }

  /// `x` is [batch, tokens, heads, head size], and may be changed.
  at::Tensor operator()(const at::Tensor& x) const {
    if (takes_fused_steps(x)) {
      fused_rope(x, cos_, sin_);
      return x;
    }
    const at::Tensor halves = x.view({x.size(0), x.size(1), x.size(2), 2, -1});
    return (halves * cos_).addcmul_(halves.flip(-2), signed_sin_).view(x.sizes());
  }

 private:
  at::Tensor cos_;
  at::Tensor sin_;
  at::Tensor signed_sin_;
};

/// On the CPU `at::rms_norm` is a long chain of small ops.
struct RmsNorm : nn::Module {
  explicit RmsNorm(const LlamaConfig& config)
      : weight(register_parameter("weight", at::empty({config.width}))),
        epsilon(at::full({}, config.epsilon, at::kFloat)) {}

  at::Tensor forward(const at::Tensor& x) const {
    if (takes_fused_steps(x) && takes_fused_steps(weight))
      return fused_rms_norm(x, weight, *epsilon.data_ptr<float>());
    if (!x.is_cpu()) return at::rms_norm(x, x.size(-1), weight.type_as(x), epsilon.item<double>());
    const at::Tensor wide = x.element_size() < 4 ? x.to(at::kFloat) : x;
    const at::Tensor length = at::linalg_vector_norm(wide, 2, -1, /*keepdim=*/true);
    const double share = 1.0 / static_cast<double>(x.size(-1));
    const at::Tensor scale = at::addcmul(epsilon, length, length, share).rsqrt_();
    return (wide * scale).type_as(x).mul_(weight);
  }

  at::Tensor weight;
  at::Tensor epsilon;
};

class LlamaBlock : public nn::Module {
 public:
  explicit LlamaBlock(const LlamaConfig& config) : head_size_(config.head_size) {
    const auto add = [](nn::Module& parent, const char* name, int64_t in, int64_t out, bool bias) {
      return nn::Linear(
          parent.register_module(name, nn::Linear(nn::LinearOptions(in, out).bias(bias))));
    };
    const int64_t query_width = config.heads * head_size_;
    const int64_t key_width = config.kv_heads * head_size_;
    attention_norm_ = register_module("input_layernorm", std::make_shared<RmsNorm>(config));
    const auto attention = register_module("self_attn", std::make_shared<nn::Module>());
    query_ = add(*attention, "q_proj", config.width, query_width, config.qkv_bias);
    key_ = add(*attention, "k_proj", config.width, key_width, config.qkv_bias);
    value_ = add(*attention, "v_proj", config.width, key_width, config.qkv_bias);
    output_ = add(*attention, "o_proj", query_width, config.width, config.output_bias);
    mlp_norm_ = register_module("post_attention_layernorm", std::make_shared<RmsNorm>(config));
    const auto mlp = register_module("mlp", std::make_shared<nn::Module>());
    gate_ = add(*mlp, "gate_proj", config.width, config.inner, config.mlp_bias);
    up_ = add(*mlp, "up_proj", config.width, config.inner, config.mlp_bias);
    down_ = add(*mlp, "down_proj", config.inner, config.width, config.mlp_bias);
  }

  // Attention and the MLP are separate functions, so that the activations of one are freed before
  // the other runs. Calibration holds the activations of all its batches at once.
  at::Tensor attend(const at::Tensor& x, const Rope& rotate, Attention& attention) const {
    const at::Tensor normed = attention_norm_->forward(x);
    const SharedInput shared(normed);
    const auto heads_of = [&](const nn::Linear& layer) {
      return project(layer, normed).view({x.size(0), x.size(1), -1, head_size_});
    };
    const at::Tensor queries = heads_of(query_);
    const at::Tensor keys = heads_of(key_);
    const at::Tensor values = heads_of(value_);
    return project(output_, attention.attend(rotate(queries), rotate(keys), values)).add_(x);
  }

  at::Tensor feed_forward(const at::Tensor& x) const {
    return project(down_, gated(mlp_norm_->forward(x))).add_(x);
  }

 private:
  /// `Linear::forward` would dispatch two more ops for the same result.
  static at::Tensor project(const nn::Linear& layer, const at::Tensor& x) {
    return at::linear(x, layer->weight, layer->bias);
  }

  at::Tensor gated(const at::Tensor& x) const {
    const SharedInput shared(x);
    at::Tensor gate = project(gate_, x);
    if (!takes_fused_steps(gate)) return at::silu(gate).mul_(project(up_, x));
    fused_silu_product(gate, project(up_, x));
    return gate;
  }

  int64_t head_size_;
  std::shared_ptr<RmsNorm> attention_norm_, mlp_norm_;
  nn::Linear query_ = nullptr, key_ = nullptr, value_ = nullptr, output_ = nullptr;
  nn::Linear gate_ = nullptr, up_ = nullptr, down_ = nullptr;
};

class Llama final : public CausalLm {
 public:
  explicit Llama(const Settings& settings)
      : CausalLm("Llama", settings.size("max_position_embeddings", 2048),
                 settings.size("vocab_size")) {
    const LlamaConfig config(settings);
    frequencies_ = rotary_of(settings, config.head_size).frequencies;
    const auto body = register_module("model", std::make_shared<nn::Module>());
    tokens_ = body->register_module("embed_tokens", nn::Embedding(vocabulary_size(), config.width));
    nn::ModuleList list = body->register_module("layers", nn::ModuleList());
    for (int64_t i = settings.size("num_hidden_layers"); i > 0; --i) {
      list->push_back(blocks_.emplace_back(std::make_shared<LlamaBlock>(config)));
    }
    norm_ = body->register_module("norm", std::make_shared<RmsNorm>(config));
    const bool tied = settings.flag("tie_word_embeddings", false);
    head_ = register_module("lm_head", std::make_shared<Head>(tokens_->weight, tied));
  }

 private:
  at::Tensor states(const at::Tensor& ids, KvCache* cache) override {
    Attention attention(cache);
    at::Tensor x = tokens_(ids);
    const Rope rotate(attention.on_device(frequencies_, ids.device()), attention.positions(ids), x);
    for (const auto& block : blocks_) {
      x = block->attend(x, rotate, attention);
      x = block->feed_forward(x);
    }
    return norm_->forward(x);
  }

  at::Tensor logits(const at::Tensor& states) override { return head_->forward(states); }

  at::Tensor frequencies_;  // As a non-buffer, it stays float32 and is not saved.
  nn::Embedding tokens_ = nullptr;
  std::vector<std::shared_ptr<LlamaBlock>> blocks_;
  std::shared_ptr<RmsNorm> norm_;
  std::shared_ptr<Head> head_;
};

GgufSettings llama_in_gguf(const Settings& settings) {
  const LlamaConfig config(settings);
  const Rotary rotary = rotary_of(settings, config.head_size);
  const bool is_scaled = !rotary.frequencies.equal(rotary.plain);
  const std::string type = settings.text("model_type");
  if (type != "llama" && config.heads * config.head_size != config.width)
    fail("llama.cpp runs no {} model whose heads do not add up to its hidden_size", type);
  if (type != "llama" && is_scaled)
    fail("llama.cpp scales the rotary embedding of no {} model in this way", type);
  return {{{"context_length", settings.size("max_position_embeddings", 2048)},
           {"embedding_length", config.width},
           {"feed_forward_length", config.inner},
           {"block_count", settings.size("num_hidden_layers")},
           {"attention.head_count", config.heads},
           {"attention.head_count_kv", config.kv_heads},
           {"attention.key_length", config.head_size},
           {"attention.value_length", config.head_size},
           {"rope.dimension_count", config.head_size},
           {"attention.layer_norm_rms_epsilon", config.epsilon},
           {"rope.freq_base", rotary.base}},
          is_scaled ? rotary.plain / rotary.frequencies : at::Tensor(),
          type == "llama" ? config.head_size : 0};
}

}  // namespace

Architecture llama_architecture(std::string model_type) {
  return {.model_type = std::move(model_type),
          .build = build_as<Llama>,
          .layers_key = "num_hidden_layers",
          .mlp_width_key = "intermediate_size",
          .mlp_width_tensor = ".mlp.up_proj.weight",
          .rms_norm_tensor = "norm.weight",
          .gguf_modules = {{"embed_tokens", "token_embd"},
                           {"norm", "output_norm"},
                           {"lm_head", "output"},
                           {"input_layernorm", "attn_norm"},
                           {"post_attention_layernorm", "ffn_norm"},
                           {"self_attn.q_proj", "attn_q"},
                           {"self_attn.k_proj", "attn_k"},
                           {"self_attn.v_proj", "attn_v"},
                           {"self_attn.o_proj", "attn_output"},
                           {"mlp.gate_proj", "ffn_gate"},
                           {"mlp.up_proj", "ffn_up"},
                           {"mlp.down_proj", "ffn_down"}},
          .gguf_settings = llama_in_gguf};
}

}  // namespace torchsmash::hub
