// The files that come with a model from the hub.
#include <ATen/ATen.h>

#include "tests/fuzz/harness.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/data/data.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/chat_format.h"
#include "torchsmash/hub/speech/decoding.h"
#include "torchsmash/hub/tokenizer/pattern.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"

namespace torchsmash::fuzz {
namespace {

using nlohmann::json;

/// A line of text to encode, and then the file.
void tokenizer_file(const std::string& input) {
  const auto [text, file] = split_line(input);
  const auto tokenizer = hub::parse_tokenizer(file);
  tokenizer->decode(tokenizer->prefix());
  tokenizer->decode(std::vector<int64_t>{-1, 0, 1, INT64_MAX});
  tokenizer->decode(tokenizer->encode(text));
}

void split_pattern(const std::string& input) {
  const auto [pattern, rest] = split_line(input);
  const std::string text = valid_utf8(rest);
  std::string joined;
  hub::Pattern::regex(pattern).split(text, [&](std::string_view piece, bool) { joined += piece; });
  require(joined == text, "the pieces are not the text");
}

/// Whether `value` holds a size that is allowed, but too large to try thousands of times a second.
bool is_costly(const json& value, double cheap, double allowed) {
  if (value.is_number()) return value > cheap && value <= allowed;
  return value.is_structured() && std::ranges::any_of(value, [&](const json& item) {
           return is_costly(item, cheap, allowed);
         });
}

void model_config(const std::string& text) {
  const json values = parse_json(text, "config.json");
  const hub::Settings config(values);
  config.tokens("eos_token_id");
  if (is_costly(values, 32, 0x1p26)) return;
  if (!hub::is_whisper(config)) return static_cast<void>(hub::build_network(config));
  hub::without_initialization(
      [&] { hub::WhisperTokens(config, hub::Whisper(config).vocabulary_size()); });
}

/// A `tokenizer_config.json`, whose "format" names a chat format.
void chat_settings(const std::string& text) {
  const hub::Settings settings(parse_json(text, "tokenizer_config.json"));
  const hub::ChatTemplate layout({{"tokenizer_config.json", text}}, settings.text("format"));
  layout.render(settings.text("system"), {"a", settings.text("reply"), " "});
}

void processor_config(const std::string& text) {
  const auto processor = hub::load_processor(file_with(text));
  json values = parse_json(read_text_file(file_with(text)), "the settings");
  if (text.find("Whisper") == std::string::npos) {
    if (!is_costly(values, 64, 16385)) processor->process({at::ones({1, 3, 5, 7}, at::kByte)});
  } else if (values["chunk_length"] == 1 && !is_costly(values, 1000, 192000)) {
    processor->process({at::ones({1, 50}), at::full({1}, 2000, at::kLong)});
  }
}

/// Has an index, and every shard.
class ShardedRepository final : public hub::Repository {
 public:
  explicit ShardedRepository(const std::string& index) : index_(file_with(index)) {}

  std::optional<std::filesystem::path> find(const std::string& name) override {
    if (name == "model.safetensors") return std::nullopt;
    const std::filesystem::path path = name;
    require(path.is_relative() && std::ranges::count(path, "..") == 0, "a shard leaves its folder");
    return index_;
  }
  std::set<std::string> list(const std::string& /*folder*/) override { return {}; }

 private:
  std::filesystem::path index_;
};

void shard_index(const std::string& text) {
  ShardedRepository repository(text);
  hub::weight_files(repository, "the model");
}

}  // namespace
}  // namespace torchsmash::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace torchsmash::fuzz;
  return run(
      data, size,
      {tokenizer_file, split_pattern, model_config, processor_config, shard_index, chat_settings});
}
