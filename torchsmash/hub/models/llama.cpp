// Llama, and the models that differ from it only in the settings of `LlamaConfig`.
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "torchsmash/hub/models/attention.h"
#include "torchsmash/hub/models/layer_steps.h"
#include "torchsmash/hub/models/llama_config.h"
#include "torchsmash/hub/models/projections.h"

namespace torchsmash::hub {
namespace {

namespace nn = torch::nn;

/// On the CPU `at::rms_norm` is a long chain of small ops.
struct RmsNorm : nn::Module {
  RmsNorm(const LlamaConfig& config, int64_t width)
      : weight(register_parameter("weight", at::empty({width}))),
        epsilon(at::full({}, config.epsilon, at::kFloat)),
        adds_one(config.is_gemma) {}

  at::Tensor forward(const at::Tensor& x) const {
    const at::Tensor factors = adds_one ? weight.to(at::kFloat) + 1 : weight;
    if (takes_fused_steps(x) && takes_fused_steps(factors))
      return fused_rms_norm(x, factors, *epsilon.data_ptr<float>());
    if (!x.is_cpu()) return at::rms_norm(x, x.size(-1), factors.type_as(x), epsilon.item<double>());
    const at::Tensor wide = x.element_size() < 4 ? x.to(at::kFloat) : x;
    const at::Tensor length = at::linalg_vector_norm(wide, 2, -1, /*keepdim=*/true);
    const double share = 1.0 / static_cast<double>(x.size(-1));
    const at::Tensor scale = at::addcmul(epsilon, length, length, share).rsqrt_();
    return (wide * scale).type_as(x).mul_(factors);
  }

  at::Tensor weight;
  at::Tensor epsilon;
  bool adds_one;
};

class LlamaBlock : public nn::Module {
 public:
  LlamaBlock(const LlamaConfig& config, int64_t window)
      : head_size_(config.head_size),
        window_(window),
        query_gain_(config.query_gain),
        uses_gelu_(config.is_gemma) {
    const auto add_norm = [&](nn::Module& parent, const char* name, int64_t width) {
      return parent.register_module(name, std::make_shared<RmsNorm>(config, width));
    };
    const auto add = [](nn::Module& parent, const char* name, int64_t in, int64_t out, bool bias) {
      return nn::Linear(
          parent.register_module(name, nn::Linear(nn::LinearOptions(in, out).bias(bias))));
    };
    const int64_t query_width = config.heads * head_size_;
    const int64_t key_width = config.kv_heads * head_size_;
    attention_norm_ = add_norm(*this, "input_layernorm", config.width);
    const auto attention = register_module("self_attn", std::make_shared<nn::Module>());
    query_ = add(*attention, "q_proj", config.width, query_width, config.qkv_bias);
    key_ = add(*attention, "k_proj", config.width, key_width, config.qkv_bias);
    value_ = add(*attention, "v_proj", config.width, key_width, config.qkv_bias);
    output_ = add(*attention, "o_proj", query_width, config.width, config.output_bias);
    if (config.normalizes_heads) {
      query_norm_ = add_norm(*attention, "q_norm", head_size_);
      key_norm_ = add_norm(*attention, "k_norm", head_size_);
    }
    mlp_norm_ = add_norm(*this, "post_attention_layernorm", config.width);
    if (config.is_gemma) {
      output_norm_ =
          std::exchange(mlp_norm_, add_norm(*this, "pre_feedforward_layernorm", config.width));
      down_norm_ = add_norm(*this, "post_feedforward_layernorm", config.width);
    }
    const auto mlp = register_module("mlp", std::make_shared<nn::Module>());
    gate_ = add(*mlp, "gate_proj", config.width, config.inner, config.mlp_bias);
    up_ = add(*mlp, "up_proj", config.width, config.inner, config.mlp_bias);
    down_ = add(*mlp, "down_proj", config.inner, config.width, config.mlp_bias);
  }

  // Attention and the MLP are separate functions, so that the activations of one are freed before
  // the other runs. Calibration holds the activations of all its batches at once.
  at::Tensor attend(const at::Tensor& x, const Rope& rotate, Attention& attention) const {
    const Projected heads = project_each({query_.get(), key_.get(), value_.get()},
                                         attention_norm_->forward(x), head_size_);
    at::Tensor queries = through(query_norm_, heads[0]);
    if (query_gain_ != 1) queries = queries * query_gain_;
    const at::Tensor mixed =
        attention.attend(rotate(queries), rotate(through(key_norm_, heads[1])), heads[2], window_);
    return added(output_, mixed, output_norm_, x);
  }

  at::Tensor feed_forward(const at::Tensor& x) const {
    return added(down_, gated(mlp_norm_->forward(x)), down_norm_, x);
  }

 private:
  /// `norm` may be null.
  static at::Tensor through(const std::shared_ptr<RmsNorm>& norm, const at::Tensor& x) {
    return norm == nullptr ? x : norm->forward(x);
  }

  static at::Tensor added(const nn::Linear& layer, const at::Tensor& x,
                          const std::shared_ptr<RmsNorm>& norm, const at::Tensor& residual) {
    return norm == nullptr ? project_and_add(layer, x, residual)
                           : norm->forward(project(layer, x)) + residual;
  }

  at::Tensor gated(const at::Tensor& x) const {
    Projected both = project_each({gate_.get(), up_.get()}, x);
    if (uses_gelu_) return at::gelu(both[0], "tanh").mul_(both[1]);
    if (!takes_fused_steps(both[0])) return at::silu(both[0]).mul_(both[1]);
    fused_silu_product(both[0], both[1]);
    return std::move(both[0]);
  }

  int64_t head_size_;
  int64_t window_;
  double query_gain_;
  bool uses_gelu_;
  std::shared_ptr<RmsNorm> attention_norm_, mlp_norm_;
  std::shared_ptr<RmsNorm> query_norm_, key_norm_, output_norm_, down_norm_;  ///< May be null.
  nn::Linear query_ = nullptr, key_ = nullptr, value_ = nullptr, output_ = nullptr;
  nn::Linear gate_ = nullptr, up_ = nullptr, down_ = nullptr;
};

class Llama final : public CausalLm {
 public:
  explicit Llama(const Settings& settings) : Llama(LlamaConfig(settings)) {}

 private:
  explicit Llama(LlamaConfig config)
      : CausalLm("Llama", config.windows.size(), config.context_length, config.vocabulary_size),
        config_(std::move(config)) {
    std::vector<at::Tensor> frequencies(config_.rotaries.size());
    std::ranges::transform(config_.rotaries, frequencies.begin(), &Rotary::frequencies);
    frequencies_ = at::stack(frequencies);
    const auto body = register_module("model", std::make_shared<nn::Module>());
    tokens_ =
        body->register_module("embed_tokens", nn::Embedding(vocabulary_size(), config_.width));
    nn::ModuleList list = body->register_module("layers", nn::ModuleList());
    for (const int64_t window : config_.windows)
      list->push_back(blocks_.emplace_back(std::make_shared<LlamaBlock>(config_, window)));
    norm_ = body->register_module("norm", std::make_shared<RmsNorm>(config_, config_.width));
    head_ = register_module("lm_head", std::make_shared<Head>(tokens_->weight, config_.is_tied));
  }

  at::Tensor states(const at::Tensor& ids, Attention& attention) override {
    at::Tensor x = tokens_(ids);
    if (config_.is_gemma) x = x * std::sqrt(static_cast<double>(config_.width));
    const at::Tensor frequencies = attention.on_device(frequencies_, ids.device());
    const at::Tensor positions = attention.positions(ids);
    std::vector<Rope> ropes;
    ropes.reserve(config_.rotaries.size());
    for (const Rotary& rotary : config_.rotaries)
      ropes.emplace_back(frequencies[std::ssize(ropes)], rotary.gain, positions, x);
    for (size_t i = 0; i < blocks_.size(); ++i) {
      x = blocks_[i]->attend(x, ropes[config_.rotary_of_block[i]], attention);
      x = blocks_[i]->feed_forward(x);
    }
    return norm_->forward(x);
  }

  at::Tensor logits(const at::Tensor& states) override {
    const at::Tensor plain = head_->forward(states);
    return config_.logit_cap == 0 ? plain : (plain / config_.logit_cap).tanh() * config_.logit_cap;
  }

  LlamaConfig config_;
  at::Tensor frequencies_;  // As a non-buffer, it stays float32 and is not saved.
  nn::Embedding tokens_ = nullptr;
  std::vector<std::shared_ptr<LlamaBlock>> blocks_;
  std::shared_ptr<RmsNorm> norm_;
  std::shared_ptr<Head> head_;
};

}  // namespace

Architecture llama_architecture(std::string model_type) {
  const bool is_gemma = model_type == "gemma3_text";
  return {
      .model_type = std::move(model_type),
      .build = build_as<Llama>,
      .layers_key = "num_hidden_layers",
      .mlp_width_key = "intermediate_size",
      .mlp_width_tensor = ".mlp.up_proj.weight",
      .rms_norm_tensor = "norm.weight",
      .overflows_f16 = is_gemma,
      .gguf_modules = {{"embed_tokens", "token_embd"},
                       {"norm", "output_norm"},
                       {"lm_head", "output"},
                       {"input_layernorm", "attn_norm"},
                       {"post_attention_layernorm", is_gemma ? "post_attention_norm" : "ffn_norm"},
                       {"pre_feedforward_layernorm", "ffn_norm"},
                       {"post_feedforward_layernorm", "post_ffw_norm"},
                       {"self_attn.q_norm", "attn_q_norm"},
                       {"self_attn.k_norm", "attn_k_norm"},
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
