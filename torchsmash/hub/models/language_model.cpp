#include "torchsmash/hub/models/language_model.h"

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/checkpoint.h"

namespace torchsmash::hub {

LanguageModel load_language_model(const std::string& source, const LoadOptions& options) {
  check_options(options);
  CountedCall counted("load");
  // The small files come first, so that an unsupported model is refused before a long download.
  Checkpoint checkpoint(source, options.progress);
  const Settings config = checkpoint.settings("config.json");
  if (is_whisper(config))
    fail("'{}' is a speech model, which transcribes and continues no text", source);
  config.require("is_causal", true);
  LanguageModel model(build_network(config));
  model.tokenizer_ = checkpoint.tokenizer();
  model.end_tokens_ = config.tokens("eos_token_id");
  if (checkpoint.find_optional("generation_config.json") != nullptr) {
    const Settings generation = checkpoint.settings("generation_config.json");
    if (generation.has("eos_token_id")) model.end_tokens_ = generation.tokens("eos_token_id");
  }
  const auto starts =
      config.has("bos_token_id") ? config.tokens("bos_token_id") : model.end_tokens_;
  if (!starts.empty()) model.start_token_ = starts.front();

  counted.describe(checkpoint.attachments());
  const auto loaded = checkpoint.load_into(model, options, architecture_of(config).rms_norm_tensor);
  model.set_loaded_from(loaded.file_bytes, loaded.milliseconds);
  model.set_example_inputs({at::zeros({1, 1}, at::kLong)});
  model.network().kv_bits_ = options.kv_bits.value_or(kFloatCache);
  return model;
}

}  // namespace torchsmash::hub
