
#include <algorithm>
#include <array>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/export/saved_model.h"
#include "torchsmash/hub/models/settings.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {
namespace {

using nlohmann::json;

enum TokenType : int32_t { kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5 };

/// Returns the split pattern of Llama 3 and Qwen2, which differ only in how they group digits.
std::string word_pattern(std::string_view digits) {
  return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + std::string(digits) +
         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

/// GGUF holds no patterns, only the name of one that llama.cpp has built in.
std::string pre_tokenizer_name(const json& settings) {
  const std::vector<json> steps = steps_of(member(settings, "pre_tokenizer"), "pretokenizers");
  const bool splits_words = steps.back().value("use_regex", true);
  if (steps.size() <= 2 && member(steps.back(), "add_prefix_space") == false) {
    const json& regex = member(member(steps[0], "pattern"), "Regex");
    if (splits_words && steps.size() == 1) return "gpt-2";
    if (splits_words && member(steps[0], "individual_digits") == true) return "smollm";
    if (!splits_words && regex == word_pattern(R"(\p{N})")) return "qwen2";
    if (!splits_words && regex == word_pattern(R"(\p{N}{1,3})")) return "llama-bpe";
  }
  fail(
      "the tokenizer splits words unlike GPT-2's, SmolLM's, Qwen2's and Llama 3's, and GGUF cannot "
      "say how");
}

void add_tokens(const TokenizerFile& tokenizer, int64_t count, GgufFile& file) {
  std::vector<std::string> tokens(count);
  for (int64_t id = 0; id < count; ++id) tokens[id] = fmt::format("[PAD{}]", id);
  std::vector<int32_t> types(count, kUnused);
  const auto set = [&](int64_t id, std::string_view text, TokenType type) {
    if (id < 0 || id >= count)
      fail("the token {:?} has the id {}, and the model has {} tokens", text, id, count);
    tokens[id] = text;
    types[id] = type;
  };
  for (size_t i = 0; i < tokenizer.ids.size(); ++i)
    set(tokenizer.ids[i], tokenizer.tokens[i], kNormal);
  for (const json& added : member(tokenizer.settings, "added_tokens"))
    set(added.value("id", int64_t{-1}), added.at("content").get<std::string>(),
        added.value("special", false) ? kControl : kUserDefined);
  std::vector<std::string> merges;
  for (size_t i = 0; i < tokenizer.merges.size(); i += 2)
    merges.push_back(fmt::format("{} {}", tokenizer.merges[i], tokenizer.merges[i + 1]));
  file.add("tokenizer.ggml.tokens", std::move(tokens));
  file.add("tokenizer.ggml.token_type", std::move(types));
  file.add("tokenizer.ggml.merges", std::move(merges));
}

/// Returns null if there is no such file.
json settings_in(const Attachments& files, const char* name) {
  return files.contains(name) ? parse_json(files.at(name), name) : json();
}

/// Returns the token that `tokenizer_config.json` names for a role. llama.cpp's converter gives it
/// priority.
std::vector<int64_t> named_token(const SavedModel& model, const Tokenizer& tokenizer,
                                 const char* role) {
  const json settings = settings_in(model.attachments(), "tokenizer_config.json");
  const json& entry = member(settings, role);
  const json& text = entry.is_object() ? member(entry, "content") : entry;
  if (!text.is_string()) return {};
  std::vector<int64_t> ids = tokenizer.encode(text.get<std::string>());
  if (ids.size() != 1) ids.clear();
  return ids;
}

/// llama.cpp stops at each of three tokens, and at those that it knows by their text.
void add_end_tokens(const SavedModel& model, const Tokenizer& tokenizer, GgufFile& file) {
  constexpr std::array kRoles = {"eos", "eot", "eom"};
  std::vector<int64_t> ends = named_token(model, tokenizer, "eos_token");
  for (const char* name : {"config.json", "generation_config.json"}) {
    const json settings = settings_in(model.attachments(), name);
    if (settings.is_null()) continue;
    for (const int64_t token : Settings(settings, name).tokens("eos_token_id")) {
      if (std::ranges::count(ends, token) == 0) ends.push_back(token);
    }
  }
  for (size_t i = 0; i < std::min(ends.size(), kRoles.size()); ++i)
    file.add_size(fmt::format("tokenizer.ggml.{}_token_id", kRoles[i]), ends[i]);
}

/// Returns the chat templates by name. Template files override those in `tokenizer_config.json`.
std::map<std::string, std::string> chat_templates_in(const Attachments& files) {
  std::map<std::string, std::string> templates;
  for (const auto& [path, text] : files) {
    const std::string name = path == "chat_template.jinja" ? "default" : chat_template_name(path);
    if (!name.empty()) templates[name] = text;
  }
  if (!templates.empty()) return templates;
  const json settings = settings_in(files, "tokenizer_config.json");
  const json& chat = member(settings, "chat_template");
  if (chat.is_string()) templates["default"] = chat;
  if (!chat.is_array()) return templates;
  for (const json& item : chat) {
    if (!member(item, "name").is_string() || !member(item, "template").is_string())
      fail("each chat template in tokenizer_config.json needs a name and a template");
    templates[item.at("name")] = item.at("template");
  }
  return templates;
}

void add_chat_templates(const Attachments& files, GgufFile& file) {
  const std::string key = "tokenizer.chat_template";
  std::vector<std::string> others;
  for (const auto& [name, text] : chat_templates_in(files)) {
    file.add(name == "default" ? key : fmt::format("{}.{}", key, name), text);
    if (name != "default") others.push_back(name);
  }
  if (!others.empty()) file.add("tokenizer.chat_templates", std::move(others));
}

}  // namespace

void add_tokenizer(const SavedModel& model, GgufFile& file) {
  const std::string& text = model.attachments().at("tokenizer.json");
  const std::shared_ptr<const Tokenizer> encoder = parse_tokenizer(text);
  const std::vector<int64_t> prefix = encoder->prefix();
  if (prefix.size() > 1)
    fail("the tokenizer starts a text with {} tokens, and GGUF can name one", prefix.size());
  const TokenizerFile tokenizer = parse_tokenizer_file(text);
  const Settings config(model.config());
  file.add("tokenizer.ggml.model", std::string("gpt2"));
  file.add("tokenizer.ggml.pre", pre_tokenizer_name(tokenizer.settings));
  add_tokens(tokenizer, config.size("vocab_size"), file);
  file.add("tokenizer.ggml.add_bos_token", !prefix.empty());
  std::vector<int64_t> starts = prefix.empty() ? named_token(model, *encoder, "bos_token") : prefix;
  if (starts.empty()) starts = config.tokens("bos_token_id");
  if (!starts.empty()) file.add_size("tokenizer.ggml.bos_token_id", starts[0]);
  add_end_tokens(model, *encoder, file);
  add_chat_templates(model.attachments(), file);
}

}  // namespace torchsmash::hub
