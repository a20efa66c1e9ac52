// Finds the tokens of windows of sound, under Whisper's rules for which token may come where.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/hub/speech/whisper.h"

namespace torchsmash::hub {

/// The special tokens that a `generation_config.json` names.
struct WhisperTokens {
  WhisperTokens(const Settings& generation, int64_t vocabulary_size);

  /// Returns the token for a code such as "de". An English-only model has none.
  std::optional<int64_t> language_token(const std::string& code) const;
  std::string language_code(std::optional<int64_t> token) const;

  int64_t first_timestamp() const { return no_timestamps + 1; }
  int64_t no_speech() const { return no_timestamps - 1; }

  int64_t start;
  int64_t end;  ///< All tokens before it are text.
  int64_t no_timestamps;
  int64_t transcribe = 0;
  std::map<std::string, int64_t> languages;
  std::vector<int64_t> suppressed;
  std::vector<int64_t> suppressed_first;
  int64_t latest_first_timestamp;  ///< In steps after `first_timestamp`.
};

/// Whether it is digital silence, for which Whisper would make up words. `sound` is not empty.
bool is_silent(const at::Tensor& sound);

struct DecodedWindow {
  std::optional<int64_t> language;
  std::vector<int64_t> prompt;
  std::vector<int64_t> tokens;  ///< Without the end token.
  /// Whether the model expected no speech, and then was unsure of its tokens or never ended.
  bool is_speechless = false;
};

/// Decodes `features` [windows, mels, frames] together. It detects each language that is not given.
std::vector<DecodedWindow> decode_windows(Whisper& network, const WhisperTokens& tokens,
                                          const at::Tensor& features,
                                          const std::vector<std::optional<int64_t>>& languages,
                                          int64_t beams, bool with_timestamps);

}  // namespace torchsmash::hub
