#pragma once

#include "torchsmash/data/tokenizer.h"
#include "torchsmash/hub/data/whisper_processor.h"
#include "torchsmash/hub/speech/decoding.h"
#include "torchsmash/model/transcriber.h"

namespace torchsmash::hub {

/// The network with all that turns sound into its inputs, and its outputs into text.
class SpeechNetwork final : public Whisper, public Transcriber {
 public:
  SpeechNetwork(const Settings& config, const Settings& generation,
                std::shared_ptr<const WhisperProcessor> own_processor,
                std::shared_ptr<const Tokenizer> tokenizer);

  /// `features` are one window.
  std::string transcribe(const at::Tensor& features) override;
  std::string text_of(const at::Tensor& ids) const override;
  std::vector<std::string> words_of(std::string_view text) const override;

  /// Leaves out special tokens and the space around the text, and mends broken characters.
  std::string text_of(std::vector<int64_t> ids) const;

  const WhisperTokens tokens;
  const std::shared_ptr<const WhisperProcessor> processor;

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
};

}  // namespace torchsmash::hub
