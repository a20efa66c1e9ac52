#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "torchsmash/hub/models/attention.h"
#include "torchsmash/hub/models/load_options.h"
#include "torchsmash/hub/models/settings.h"

namespace torchsmash::hub {

/// Whisper's encoder and decoder. It is an ordinary module, with transformers' parameter names.
class Whisper : public torch::nn::Module {
 public:
  explicit Whisper(const Settings& config);

  /// Returns the logits [batch, tokens, vocabulary] for log-mel features [batch, mels, frames] and
  /// the decoder's ids [batch, tokens].
  at::Tensor forward(const at::Tensor& features, const at::Tensor& ids);

  /// What the decoder remembers of the sound and of its tokens.
  struct Memory {
    std::vector<CrossAttention> sound;  ///< For each layer.
    KvCache tokens;
  };

  Memory listen(const at::Tensor& features);

  /// Appends `ids`, which have the same number of consecutive rows for each sound, and returns the
  /// last position's logits [rows, vocabulary].
  at::Tensor next_logits(const at::Tensor& ids, Memory& memory);

  int64_t mels() const { return mels_; }
  int64_t frames() const { return frames_; }  ///< Of one window.
  int64_t context_length() const { return context_length_; }
  int64_t vocabulary_size() const { return vocabulary_size_; }

  int kv_bits() const { return kv_bits_; }
  void set_kv_bits(int bits) { kv_bits_ = bits; }

 private:
  struct Parts;

  at::Tensor encode(const at::Tensor& features) const;
  at::Tensor decode(const at::Tensor& ids, KvCache* cache,
                    c10::function_ref<CrossAttention(size_t layer)> sound) const;

  int64_t mels_;
  int64_t frames_;
  int64_t context_length_;
  int64_t vocabulary_size_;
  int kv_bits_ = kFloatCache;
  std::shared_ptr<Parts> parts_;
};

}  // namespace torchsmash::hub
