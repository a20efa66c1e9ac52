#pragma once

#include <ATen/core/Generator.h>

#include "torchsmash/hub/models/generate.h"

namespace torchsmash::hub {

void check_sampling(const GenerateOptions& options);

/// Draws the tokens [batch, 1] that follow `logits` [batch, vocabulary]. `seen` gets the repetition
/// penalty.
at::Tensor sample_tokens(const LanguageModel& model, const at::Tensor& logits,
                         const GenerateOptions& options, const std::vector<int64_t>& seen,
                         at::Generator& generator);

/// Continues prompts one after the other. One that starts with all of the last prompt and its
/// continuation reuses their KV cache.
class TextGenerator {
 public:
  /// `model` must outlive it.
  explicit TextGenerator(const LanguageModel& model) : model_(model) {}

  /// A SentencePiece tokenizer drops the space before the first word if it `starts_new_text`.
  Generation generate(std::vector<int64_t> ids, const std::vector<int64_t>& end_tokens,
                      const GenerateOptions& options, bool starts_new_text);

 private:
  at::Tensor logits_after(const std::vector<int64_t>& ids);

  const LanguageModel& model_;
  Autoregressive::Step step_;
  std::vector<int64_t> cached_;
};

}  // namespace torchsmash::hub
