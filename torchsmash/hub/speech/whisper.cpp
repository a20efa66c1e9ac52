#include "torchsmash/hub/speech/whisper.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/layer_steps.h"
#include "torchsmash/hub/models/projections.h"

namespace torchsmash::hub {
namespace {

namespace nn = torch::nn;

at::Tensor through(const nn::LayerNorm& norm, const at::Tensor& x) {
  const double epsilon = norm->options.eps();
  if (takes_fused_steps(x) && takes_fused_steps(norm->weight) && takes_fused_steps(norm->bias))
    return fused_layer_norm(x, norm->weight, norm->bias, static_cast<float>(epsilon));
  return at::layer_norm(x, x.size(-1), norm->weight, norm->bias, epsilon);
}

at::Tensor activated(const at::Tensor& x) {
  return takes_fused_steps(x) ? fused_gelu(x) : at::gelu(x);
}

/// The projections around one attention, and the norm before them.
class AttentionLayers {
 public:
  AttentionLayers(nn::Module& block, const std::string& name, int64_t width, int64_t heads)
      : head_size_(width / heads) {
    const auto parent = block.register_module(name, std::make_shared<nn::Module>());
    key_ =
        parent->register_module("k_proj", nn::Linear(nn::LinearOptions(width, width).bias(false)));
    value_ = parent->register_module("v_proj", nn::Linear(width, width));
    query_ = parent->register_module("q_proj", nn::Linear(width, width));
    output_ = parent->register_module("out_proj", nn::Linear(width, width));
    norm_ =
        block.register_module(name + "_layer_norm", nn::LayerNorm(nn::LayerNormOptions({width})));
  }

  /// `attend` takes the queries, keys and values.
  template <typename Attend>
  at::Tensor add_own(const at::Tensor& x, const Attend& attend) const {
    const Projected heads =
        project_each({query_.get(), key_.get(), value_.get()}, through(norm_, x), head_size_);
    return project_and_add(output_, attend(heads[0], heads[1], heads[2]), x);
  }

  CrossAttention remember(const at::Tensor& sound, int bits) const {
    const Projected heads = project_each({key_.get(), value_.get()}, sound, head_size_);
    return {heads[0], heads[1], bits};
  }

  at::Tensor add_sound(const at::Tensor& x, const CrossAttention& sound) const {
    const Projected heads = project_each(query_.get(), through(norm_, x), head_size_);
    return project_and_add(output_, sound.attend(heads[0]), x);
  }

 private:
  int64_t head_size_;
  nn::Linear key_ = nullptr, value_ = nullptr, query_ = nullptr, output_ = nullptr;
  nn::LayerNorm norm_ = nullptr;
};

struct WhisperBlock : nn::Module {
  WhisperBlock(int64_t width, int64_t heads, int64_t inner, bool hears)
      : own(*this, "self_attn", width, heads) {
    if (hears) cross.emplace(*this, "encoder_attn", width, heads);
    up = register_module("fc1", nn::Linear(width, inner));
    down = register_module("fc2", nn::Linear(inner, width));
    norm = register_module("final_layer_norm", nn::LayerNorm(nn::LayerNormOptions({width})));
  }

  at::Tensor feed_forward(const at::Tensor& x) const {
    return project_and_add(down, activated(project(up, through(norm, x))), x);
  }

  AttentionLayers own;
  std::optional<AttentionLayers> cross;
  nn::Linear up = nullptr, down = nullptr;
  nn::LayerNorm norm = nullptr;
};

/// What the encoder and the decoder both have. `side` is "encoder" or "decoder".
struct WhisperStack {
  WhisperStack(nn::Module& parent, const Settings& config, const std::string& side,
               int64_t length) {
    constexpr int64_t kMaxLayers = 4096;
    const int64_t width = config.size("d_model");
    const int64_t heads = config.size(side + "_attention_heads");
    if (width % heads != 0) config.refuse(side + "_attention_heads", "a divisor of d_model");
    positions = parent.register_module("embed_positions", nn::Embedding(length, width));
    nn::ModuleList list = parent.register_module("layers", nn::ModuleList());
    for (int64_t i = config.size(side + "_layers", {}, kMaxLayers); i > 0; --i) {
      list->push_back(blocks.emplace_back(std::make_shared<WhisperBlock>(
          width, heads, config.size(side + "_ffn_dim"), side == "decoder")));
    }
    norm = parent.register_module("layer_norm", nn::LayerNorm(nn::LayerNormOptions({width})));
  }

  nn::Embedding positions = nullptr;
  std::vector<std::shared_ptr<WhisperBlock>> blocks;
  nn::LayerNorm norm = nullptr;
};

}  // namespace

struct Whisper::Parts {
  nn::Conv1d first_convolution;
  nn::Conv1d second_convolution;
  WhisperStack encoder;
  nn::Embedding tokens;
  WhisperStack decoder;
  std::shared_ptr<Head> head = nullptr;
};

Whisper::Whisper(const Settings& config)
    : Module("Whisper"),
      mels_(config.size("num_mel_bins", 80)),
      frames_(2 * config.size("max_source_positions", 1500)),
      context_length_(config.size("max_target_positions", 448)),
      vocabulary_size_(config.size("vocab_size")) {
  config.require("activation_function", "gelu");
  config.require("scale_embedding", false);
  config.require("quantization_config", nullptr);
  const int64_t width = config.size("d_model");
  const auto body = register_module("model", std::make_shared<nn::Module>());
  const auto encoder = body->register_module("encoder", std::make_shared<nn::Module>());
  const auto decoder = body->register_module("decoder", std::make_shared<nn::Module>());
  parts_ = std::make_shared<Parts>(Parts{
      encoder->register_module("conv1", nn::Conv1d(nn::Conv1dOptions(mels_, width, 3).padding(1))),
      encoder->register_module("conv2",
                               nn::Conv1d(nn::Conv1dOptions(width, width, 3).stride(2).padding(1))),
      WhisperStack(*encoder, config, "encoder", frames_ / 2),
      decoder->register_module("embed_tokens", nn::Embedding(vocabulary_size_, width)),
      WhisperStack(*decoder, config, "decoder", context_length_)});
  parts_->head = register_module(
      "proj_out",
      std::make_shared<Head>(parts_->tokens->weight, config.flag("tie_word_embeddings", true)));
}

at::Tensor Whisper::encode(const at::Tensor& features) const {
  if (features.dim() != 3 || features.size(1) != mels_ || features.size(2) != frames_)
    fail("Whisper takes features of shape [batch, {}, {}], not {}", mels_, frames_,
         features.sizes().vec());
  WhisperStack& encoder = parts_->encoder;
  const at::Device device = encoder.norm->weight.device();
  const at::Tensor positions =
      encoder.positions(at::arange(frames_ / 2, at::device(device).dtype(at::kLong)));
  at::Tensor x = activated(parts_->first_convolution(features.to(positions.options())));
  x = activated(parts_->second_convolution(x).mT().contiguous()) + positions;
  for (const auto& block : encoder.blocks) {
    x = block->own.add_own(x, [&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
      return attend_to_all(q, k, v, kv_bits_);
    });
    x = block->feed_forward(x);
  }
  return through(encoder.norm, x);
}

at::Tensor Whisper::decode(const at::Tensor& ids, KvCache* cache,
                           c10::function_ref<CrossAttention(size_t layer)> sound) const {
  check_ids(ids, cache == nullptr ? 0 : cache->length(), context_length_, vocabulary_size_);
  WhisperStack& decoder = parts_->decoder;
  Attention attention(cache, decoder.blocks.size(), kv_bits_);
  const at::Tensor placed = ids.to(decoder.norm->weight.device());
  at::Tensor x = parts_->tokens(placed) + decoder.positions(attention.positions(placed));
  for (size_t i = 0; i < decoder.blocks.size(); ++i) {
    const WhisperBlock& block = *decoder.blocks[i];
    x = block.own.add_own(x, [&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
      return attention.attend(q, k, v);
    });
    x = block.cross.value().add_sound(x, sound(i));
    x = block.feed_forward(x);
  }
  attention.finish(ids.size(1));
  return through(decoder.norm, x);
}

at::Tensor Whisper::forward(const at::Tensor& features, const at::Tensor& ids) {
  const at::Tensor sound = encode(features);
  return parts_->head->forward(decode(ids, nullptr, [&](size_t layer) {
    return parts_->decoder.blocks[layer]->cross.value().remember(sound, kv_bits_);
  }));
}

Whisper::Memory Whisper::listen(const at::Tensor& features) {
  // On a CPU, one window's activations are all that the caches hold.
  std::vector<std::vector<CrossAttention>> layers(parts_->decoder.blocks.size());
  const bool is_cpu = parts_->encoder.norm->weight.is_cpu();
  for (const at::Tensor& some : features.split(is_cpu ? 1 : features.size(0))) {
    const at::Tensor sound = encode(some);
    for (size_t i = 0; i < layers.size(); ++i)
      layers[i].push_back(parts_->decoder.blocks[i]->cross.value().remember(sound, kv_bits_));
  }
  Memory memory;
  for (std::vector<CrossAttention>& parts : layers)
    memory.sound.emplace_back(std::exchange(parts, {}));
  return memory;
}

at::Tensor Whisper::next_logits(const at::Tensor& ids, Memory& memory) {
  const at::Tensor states =
      decode(ids, &memory.tokens, [&](size_t layer) { return memory.sound[layer]; });
  return parts_->head->forward(states.select(1, -1));
}

}  // namespace torchsmash::hub
