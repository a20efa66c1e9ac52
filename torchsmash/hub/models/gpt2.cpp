#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>

#include <numbers>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/attention.h"

namespace torchsmash::hub {
namespace {

namespace nn = torch::nn;

struct Gpt2Config {
  explicit Gpt2Config(const Settings& settings) : config(settings) {
    config.require("scale_attn_weights", true);
    config.require("scale_attn_by_inverse_layer_idx", false);
    config.require("add_cross_attention", false);
    if (width % heads != 0)
      fail("config.json: n_embd {} is no multiple of n_head {}", width, heads);
  }

  nn::LayerNorm norm() const { return nn::LayerNorm(nn::LayerNormOptions({width}).eps(epsilon)); }

  const Settings& config;
  int64_t width = config.size("n_embd");
  int64_t heads = config.size("n_head");
  int64_t inner = config.size("n_inner", 4 * width);
  double epsilon = config.number("layer_norm_epsilon", 1e-5);
  std::string activation =
      config.choice("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu"});
};

/// A linear layer whose weight is [in, out], as GPT-2's checkpoints store it.
struct Projection : nn::Module {
  Projection(int64_t in, int64_t out)
      : weight(register_parameter("weight", at::empty({in, out}))),
        bias(register_parameter("bias", at::empty({out}))) {}

  at::Tensor forward(const at::Tensor& x) const { return at::addmm(bias, x, weight); }

  at::Tensor weight;
  at::Tensor bias;
};

/// `gelu_new` is `at::gelu`'s tanh form, but rounded step by step as in transformers. GPT-2's
/// logits reach 300, and the other rounding moves them by more than 0.001.
at::Tensor activate(const at::Tensor& x, std::string_view name) {
  if (name != "gelu_new") return at::gelu(x, name == "gelu" ? "none" : "tanh");
  const double slope = std::sqrt(2 / std::numbers::pi);
  return x.pow(3).mul_(0.044715).add_(x).mul_(slope).tanh_().add(1).mul_(x).mul_(0.5);
}

class Gpt2Block : public nn::Module {
 public:
  explicit Gpt2Block(const Gpt2Config& config)
      : heads_(config.heads), activation_(config.activation) {
    const auto add = [](nn::Module& parent, const char* name, int64_t in, int64_t out) {
      return parent.register_module(name, std::make_shared<Projection>(in, out));
    };
    attention_norm_ = register_module("ln_1", config.norm());
    const auto attention = register_module("attn", std::make_shared<nn::Module>());
    qkv_ = add(*attention, "c_attn", config.width, 3 * config.width);
    output_ = add(*attention, "c_proj", config.width, config.width);
    mlp_norm_ = register_module("ln_2", config.norm());
    const auto mlp = register_module("mlp", std::make_shared<nn::Module>());
    up_ = add(*mlp, "c_fc", config.width, config.inner);
    down_ = add(*mlp, "c_proj", config.inner, config.width);
  }

  /// `x` is [batch * tokens, width].
  at::Tensor forward(at::Tensor x, int64_t batch, Attention& attention) {
    const std::vector<at::Tensor> qkv =
        qkv_->forward(attention_norm_(x)).view({batch, x.size(0) / batch, 3, heads_, -1}).unbind(2);
    x = x + output_->forward(attention.attend(qkv[0], qkv[1], qkv[2]).flatten(0, 1));
    return x + down_->forward(activate(up_->forward(mlp_norm_(x)), activation_));
  }

 private:
  int64_t heads_;
  std::string activation_;
  nn::LayerNorm attention_norm_ = nullptr;
  nn::LayerNorm mlp_norm_ = nullptr;
  std::shared_ptr<Projection> qkv_, output_, up_, down_;
};

class Gpt2 final : public CausalLm {
 public:
  explicit Gpt2(const Settings& settings)
      : CausalLm("Gpt2", settings.size("n_layer"), settings.size("n_positions", 1024),
                 settings.size("vocab_size")) {
    const Gpt2Config config(settings);
    const auto body = register_module("transformer", std::make_shared<nn::Module>());
    tokens_ = body->register_module("wte", nn::Embedding(vocabulary_size(), config.width));
    positions_ = body->register_module("wpe", nn::Embedding(context_length(), config.width));
    nn::ModuleList list = body->register_module("h", nn::ModuleList());
    for (int64_t i = settings.size("n_layer"); i > 0; --i) {
      list->push_back(blocks_.emplace_back(std::make_shared<Gpt2Block>(config)));
    }
    norm_ = body->register_module("ln_f", config.norm());
    const bool tied = settings.flag("tie_word_embeddings", true);
    head_ = register_module("lm_head", std::make_shared<Head>(tokens_->weight, tied));
  }

 private:
  at::Tensor states(const at::Tensor& ids, Attention& attention) override {
    at::Tensor x = (tokens_(ids) + positions_(attention.positions(ids))).flatten(0, 1);
    for (const auto& block : blocks_) x = block->forward(x, ids.size(0), attention);
    return norm_(x).unflatten(0, ids.sizes());
  }

  at::Tensor logits(const at::Tensor& states) override { return head_->forward(states); }

  nn::Embedding tokens_ = nullptr;
  nn::Embedding positions_ = nullptr;
  std::vector<std::shared_ptr<Gpt2Block>> blocks_;
  nn::LayerNorm norm_ = nullptr;
  std::shared_ptr<Head> head_;
};

GgufSettings gpt2_in_gguf(const Settings& settings) {
  const Gpt2Config config(settings);
  return {"gpt2",
          {{"context_length", settings.size("n_positions", 1024)},
           {"embedding_length", config.width},
           {"feed_forward_length", config.inner},
           {"block_count", settings.size("n_layer")},
           {"attention.head_count", config.heads},
           {"attention.layer_norm_epsilon", config.epsilon}}};
}

}  // namespace

Architecture gpt2_architecture() {
  return {.model_type = "gpt2",
          .build = build_as<Gpt2>,
          .layers_key = "n_layer",
          .mlp_width_key = "n_inner",
          .mlp_width_tensor = ".mlp.c_fc.bias",
          .transposed_layers = ".c_",
          .gguf_modules = {{"wte", "token_embd"},
                           {"wpe", "position_embd"},
                           {"ln_f", "output_norm"},
                           {"lm_head", "output"},
                           {"ln_1", "attn_norm"},
                           {"ln_2", "ffn_norm"},
                           {"attn.c_attn", "attn_qkv"},
                           {"attn.c_proj", "attn_output"},
                           {"mlp.c_fc", "ffn_up"},
                           {"mlp.c_proj", "ffn_down"}},
          .gguf_settings = gpt2_in_gguf};
}

}  // namespace torchsmash::hub
