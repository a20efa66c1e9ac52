#include "torchsmash/hub/speech/speech_model.h"

#include <ATen/ATen.h>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/data/media_files.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/checkpoint.h"
#include "torchsmash/hub/speech/speech_network.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {
namespace {

std::shared_ptr<const WhisperProcessor> processor_in(Checkpoint& checkpoint) {
  const bool is_nested = checkpoint.find(kProcessorFile) == nullptr &&
                         checkpoint.find("processor_config.json") != nullptr;
  const std::string name = is_nested ? "processor_config.json" : kProcessorFile;
  auto processor = std::dynamic_pointer_cast<const WhisperProcessor>(
      parse_processor(checkpoint.require(name), name));
  if (processor == nullptr) fail("{} is not for Whisper's features", name);
  checkpoint.replace(kProcessorFile, processor->text);
  return processor;
}

}  // namespace

SpeechNetwork::SpeechNetwork(const Settings& config, const Settings& generation,
                             std::shared_ptr<const WhisperProcessor> own_processor,
                             std::shared_ptr<const Tokenizer> tokenizer)
    : Whisper(config),
      tokens(generation, vocabulary_size()),
      processor(std::move(own_processor)),
      tokenizer_(std::move(tokenizer)) {
  if (processor->window_samples() / processor->frame_samples() != frames())
    fail("the processor's windows do not have the model's {} frames", frames());
}

std::string SpeechNetwork::transcribe(const at::Tensor& features) {
  const DecodedWindow window =
      decode_windows(*this, tokens, features, {std::nullopt}, 1, /*with_timestamps=*/false)[0];
  return window.is_speechless ? "" : text_of(window.tokens);
}

std::string SpeechNetwork::text_of(const at::Tensor& ids) const {
  const at::Tensor all = ids.to(at::kCPU, at::kLong).contiguous();
  return text_of(std::vector(all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel()));
}

std::string SpeechNetwork::text_of(std::vector<int64_t> ids) const {
  std::erase_if(ids, [&](int64_t id) { return id >= tokens.end; });
  return std::string(trim(valid_utf8(tokenizer_->decode(ids))));
}

std::vector<std::string> SpeechNetwork::words_of(std::string_view text) const {
  const std::string plain = to_lowercase(to_nfc(valid_utf8(std::string(text))));
  std::vector<std::string> words(1);
  for (std::string_view rest = plain; !rest.empty();) {
    const char32_t c = pop_character(rest);
    if (c == '\'' || c == U'’') continue;
    is_space(c) || is_punctuation(c) ? words.push_back("") : append_character(c, words.back());
  }
  std::erase(words, "");
  return words;
}

SpeechModel::SpeechModel(const std::shared_ptr<SpeechNetwork>& network) : Model(network) {}

SpeechNetwork& SpeechModel::network() const { return static_cast<SpeechNetwork&>(module()); }

SpeechModel load_speech_model(const std::string& source, const LoadOptions& options) {
  check_options(options);
  CountedCall counted("load");
  Checkpoint checkpoint(source, options.progress);
  const Settings config = checkpoint.settings("config.json");
  if (!is_whisper(config)) config.refuse("model_type", "whisper, to transcribe");
  const Settings generation = checkpoint.settings("generation_config.json");
  const auto processor = processor_in(checkpoint);
  const auto tokenizer = checkpoint.tokenizer();
  std::shared_ptr<SpeechNetwork> network;
  without_initialization(
      [&] { network = std::make_shared<SpeechNetwork>(config, generation, processor, tokenizer); });
  SpeechModel model(network);
  counted.describe(checkpoint.attachments());
  const auto loaded = checkpoint.load_into(model, options);
  model.set_loaded_from(loaded.file_bytes, loaded.milliseconds);
  model.set_class_axis(-1);
  model.set_example_inputs({at::zeros({1, network->mels(), network->frames()}),
                            at::full({1, 1}, network->tokens.start, at::kLong)});
  network->set_kv_bits(options.kv_bits.value_or(
      checkpoint.is_quantized() && options.device.is_cpu() ? 8 : kFloatCache));
  return model;
}

bool is_speech_model(const std::string& source, const ProgressCallback& progress) {
  Checkpoint checkpoint(source, progress);
  return checkpoint.find("config.json") != nullptr &&
         is_whisper(checkpoint.settings("config.json"));
}

Recording read_recording(const std::filesystem::path& path) {
  const std::vector<at::Tensor> sound = read_sound(path);
  return {sound[0], sound[1].item<int64_t>()};
}

}  // namespace torchsmash::hub
