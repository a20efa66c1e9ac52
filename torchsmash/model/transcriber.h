#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <vector>

namespace torchsmash {

/// The interface for speech recognition. A module that also derives from it supports `wer`.
///
/// A batch then has one recording. Its inputs are the features and the token ids of the original
/// model's transcript. Its labels, if it has any, are the UTF-8 bytes of the true transcript.
class Transcriber {
 public:
  virtual ~Transcriber() = default;

  virtual std::string transcribe(const at::Tensor& features) = 0;

  virtual std::string text_of(const at::Tensor& ids) const = 0;

  /// Splits a text into words, without the case and the punctuation that cannot be heard.
  virtual std::vector<std::string> words_of(std::string_view text) const = 0;
};

}  // namespace torchsmash
