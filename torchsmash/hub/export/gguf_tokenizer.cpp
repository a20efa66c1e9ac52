#include <algorithm>
#include <array>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/export/saved_model.h"
#include "torchsmash/hub/models/settings.h"
#include "torchsmash/hub/models/tokenizer_config.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"
#include "torchsmash/hub/tokenizer/vocabulary.h"

namespace torchsmash::hub {
namespace {

using nlohmann::json;

enum TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

/// Returns the split pattern of Llama 3 and Qwen2, which differ only in how they group digits.
std::string word_pattern(std::string_view digits) {
  return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + std::string(digits) +
         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

/// GGUF holds no patterns, only the name of one that llama.cpp has built in.
std::string pre_tokenizer_name(const json& settings) {
  const std::vector<json> steps = steps_of(member(settings, "pre_tokenizer"), "pretokenizers");
  if (!steps.empty() && steps.size() <= 2 && steps.back().at("type") == "ByteLevel" &&
      member(steps.back(), "add_prefix_space") == false) {
    const bool splits_words = steps.back().value("use_regex", true);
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

/// Returns whether a SentencePiece BPE puts a space before a text. It must otherwise only mark
/// spaces.
bool adds_space(const json& settings) {
  const json marks = {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", "▁"}};
  const json prepends = {{"type", "Prepend"}, {"prepend", "▁"}};
  const std::vector<json> changes = steps_of(member(settings, "normalizer"), "normalizers");
  const json& split = member(settings, "pre_tokenizer");
  // Gemma splits at spaces, of which none are left by then.
  const bool never_splits = split.is_null() || member(split, "pattern") == marks["pattern"];
  if (never_splits && changes == std::vector{prepends, marks}) return true;
  if (never_splits && changes == std::vector<json>(1, marks)) return false;
  if (changes.empty() && member(split, "type") == "Metaspace" && member(split, "split") == false &&
      member(split, "replacement") == "▁")
    return member(split, "prepend_scheme") != "never";
  fail(
      "the tokenizer marks spaces unlike Llama 2's, Mistral's and Gemma's, and GGUF cannot say "
      "how");
}

/// llama.cpp's SentencePiece has no merges, and joins the pair whose token has the highest score.
std::vector<float> scores_of(const TokenizerFile& tokenizer,
                             const std::vector<std::string>& tokens) {
  std::unordered_map<std::string, float> by_token;
  for (size_t i = 0; i < tokenizer.merges.size(); i += 2)
    by_token.emplace(fmt::format("{}{}", tokenizer.merges[i], tokenizer.merges[i + 1]),
                     -static_cast<float>(i));
  std::vector<float> scores;
  scores.reserve(tokens.size());
  for (const std::string& token : tokens)
    scores.push_back(by_token.try_emplace(token, -1e9F).first->second);
  return scores;
}

void add_tokens(const TokenizerFile& tokenizer, int64_t count, GgufFile& file) {
  const json& model = member(tokenizer.settings, "model");
  if (!model.contains("merges")) fail("GGUF export takes only a BPE tokenizer");
  const bool is_sentence_piece = member(model, "byte_fallback") == true;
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
    set(tokenizer.ids[i], tokenizer.tokens[i],
        is_sentence_piece && fallback_byte(tokenizer.tokens[i]) ? kByte : kNormal);
  for (const json& added : member(tokenizer.settings, "added_tokens"))
    set(added.value("id", int64_t{-1}), added.at("content").get<std::string>(),
        added.value("special", false) ? kControl : kUserDefined);
  file.add("tokenizer.ggml.model", std::string(is_sentence_piece ? "llama" : "gpt2"));
  file.add("tokenizer.ggml.pre",
           is_sentence_piece ? "default" : pre_tokenizer_name(tokenizer.settings));
  if (is_sentence_piece) {
    file.add("tokenizer.ggml.add_space_prefix", adds_space(tokenizer.settings));
    file.add("tokenizer.ggml.scores", scores_of(tokenizer, tokens));
    const auto unknown = std::ranges::find(tokens, member(model, "unk_token"),
                                           [](const std::string& token) { return json(token); });
    if (unknown != tokens.end()) {
      types[unknown - tokens.begin()] = kUnknown;
      file.add_size("tokenizer.ggml.unknown_token_id", unknown - tokens.begin());
    }
  } else {
    std::vector<std::string> merges;
    for (size_t i = 0; i < tokenizer.merges.size(); i += 2)
      merges.push_back(fmt::format("{} {}", tokenizer.merges[i], tokenizer.merges[i + 1]));
    file.add("tokenizer.ggml.merges", std::move(merges));
  }
  file.add("tokenizer.ggml.tokens", std::move(tokens));
  file.add("tokenizer.ggml.token_type", std::move(types));
}

/// Returns the token that `tokenizer_config.json` names for a role. llama.cpp's converter gives it
/// priority.
std::vector<int64_t> named_token(const SavedModel& model, const Tokenizer& tokenizer,
                                 const char* role) {
  const auto id = single_token(tokenizer, token_for(model.attachments(), role));
  return id ? std::vector{*id} : std::vector<int64_t>();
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
  add_tokens(tokenizer, config.size("vocab_size"), file);
  file.add("tokenizer.ggml.add_bos_token", !prefix.empty());
  std::vector<int64_t> starts = prefix.empty() ? named_token(model, *encoder, "bos_token") : prefix;
  if (starts.empty()) starts = config.tokens("bos_token_id");
  if (!starts.empty()) file.add_size("tokenizer.ggml.bos_token_id", starts[0]);
  add_end_tokens(model, *encoder, file);
  add_chat_templates(model.attachments(), file);
}

}  // namespace torchsmash::hub
