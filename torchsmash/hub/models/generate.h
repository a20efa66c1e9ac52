#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/hub/models/language_model.h"

namespace torchsmash::hub {

struct GenerateOptions {
  int64_t max_tokens = 64;
  double temperature = 0;  ///< Zero selects greedy decoding.
  uint64_t seed = 0;
  bool stop_at_end_token = true;
  std::function<void(std::string_view)> on_text = {};  ///< Streams each token's bytes.
  int64_t top_k = 0;  ///< If positive, only so many of the likeliest tokens can be drawn.
  double top_p = 1;   ///< Of those, only the likeliest that together have this probability.
  double repetition_penalty = 1;  ///< Makes the tokens so far less likely, as in transformers.
};

struct Generation {
  std::string text;  ///< The generated text, without the prompt.
  std::vector<int64_t> tokens;
  int64_t prompt_tokens = 0;
  double prompt_seconds = 0;  ///< The time to the first token.
  /// The decode rate after the first token, or zero if there was no such step.
  double tokens_per_second = 0;
};

/// Continues `prompt` as it stands, with no chat template, until an end token, `max_tokens` or the
/// end of the model's context.
Generation generate(const LanguageModel& model, std::string_view prompt,
                    const GenerateOptions& options = {});

struct SampleOptions {
  int64_t sequences = 16;
  int64_t length = 128;
  uint64_t seed = 0;
  ProgressCallback progress = {};
};

/// Samples text from the model at temperature 1, for evaluation without a data file.
DataModule sample_text(const LanguageModel& model, const SampleOptions& options = {});

}  // namespace torchsmash::hub
