#include "torchsmash/hub/tokenizer/tokenizer.h"

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <unordered_map>
#include <utility>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/tokenizer/detokenizer.h"
#include "torchsmash/hub/tokenizer/frame.h"
#include "torchsmash/hub/tokenizer/normalizer.h"
#include "torchsmash/hub/tokenizer/pre_tokenizer.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"
#include "torchsmash/hub/tokenizer/unicode.h"
#include "torchsmash/hub/tokenizer/vocabulary.h"

namespace torchsmash::hub {
namespace {

using Json = nlohmann::json;

std::unique_ptr<SubwordModel> subword_model(const TokenizerFile& file,
                                            const Vocabulary& vocabulary) {
  const Json& model = member(file.settings, "model");
  if (!model.is_object()) fail("tokenizer.json describes no model");
  // Old files give no type.
  const std::string type =
      model.value("type", model.contains("merges")                      ? "BPE"
                          : !file.scores.empty()                        ? "Unigram"
                          : model.contains("continuing_subword_prefix") ? "WordPiece"
                                                                        : "WordLevel");
  if (type == "BPE") return bpe_model(file, vocabulary);
  if (type == "Unigram") return unigram_model(file, vocabulary);
  if (type == "WordPiece") return word_piece_model(file, vocabulary);
  fail("tokenizer.json: the {:?} model is not supported, only BPE, Unigram and WordPiece", type);
}

struct AddedToken {
  std::string content;  ///< It is never empty.
  int32_t id = 0;
  bool strips_left = false;  ///< The token swallows the white space on that side.
  bool strips_right = false;
};

/// Finds the tokens, such as `<|endoftext|>`, that are matched whole before pre-tokenization.
class AddedTokens {
 public:
  void add(AddedToken token) {
    by_first_byte_[static_cast<uint8_t>(token.content.front())].push_back(std::move(token));
  }

  /// Appends the ids of the leftmost, longest matches in valid UTF-8 `text`. The text around them
  /// goes to `encode_rest`, in order.
  void encode(std::string_view text, std::vector<int64_t>& ids,
              const std::function<void(std::string_view)>& encode_rest) const {
    // The search goes on inside swallowed white space, as in `tokenizers`, so `at` can trail
    // `done`.
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
      const AddedToken* token = longest_at_start_of(text.substr(at));
      if (token == nullptr) {
        ++at;
        continue;
      }
      std::string_view before = text.substr(done, at - std::min(done, at));
      if (token->strips_left) before.remove_suffix(trailing_space(before));
      if (!before.empty()) encode_rest(before);
      ids.push_back(token->id);
      at += token->content.size();
      done = token->strips_right ? std::max(at, done) : at;
      if (token->strips_right) done += leading_space(text.substr(done));
    }
    if (done < text.size()) encode_rest(text.substr(done));
  }

 private:
  const AddedToken* longest_at_start_of(std::string_view text) const {
    const AddedToken* longest = nullptr;
    for (const AddedToken& token : by_first_byte_[static_cast<uint8_t>(text.front())]) {
      if (!text.starts_with(token.content)) continue;
      if (longest == nullptr || token.content.size() > longest->content.size()) longest = &token;
    }
    return longest;
  }

  std::array<std::vector<AddedToken>, 256> by_first_byte_;
};

/// The stages of a `tokenizer.json`, one after the other.
class Pipeline final : public Tokenizer {
 public:
  Pipeline(TokenizerFile file, std::string text)
      : text_(std::move(text)),
        vocabulary_(std::move(file.tokens), file.ids),
        model_(subword_model(file, vocabulary_)),
        normalizer_(member(file.settings, "normalizer")),
        pre_tokenizer_(member(file.settings, "pre_tokenizer")),
        detokenizer_(member(file.settings, "decoder"), pre_tokenizer_.is_byte_level()) {
    std::vector<int64_t>* side = &prefix_;
    for (const FramePiece& piece :
         frame_of(member(file.settings, "post_processor"), /*is_pair=*/false)) {
      if (piece.token) {
        side->push_back(*piece.token);
      } else {
        side = &suffix_;
      }
    }
    read_added_tokens(member(file.settings, "added_tokens"));
  }

  std::vector<int64_t> encode(std::string_view text) const override {
    if (const auto offset = find_invalid_utf8(text)) {
      fail("the text is not valid UTF-8 at byte {}", *offset);
    }
    std::vector<int64_t> ids;
    const auto encode_words = [&](std::string_view plain) {
      pre_tokenizer_.for_each_word(plain, /*is_first=*/ids.empty(),
                                   [&](std::string_view word) { model_->encode(word, ids); });
    };
    raw_tokens_.encode(text, ids, [&](std::string_view piece) {
      normalized_tokens_.encode(normalizer_.apply(piece), ids, encode_words);
    });
    return ids;
  }

  std::string decode(std::span<const int64_t> ids) const override {
    Detokenizer::Tokens tokens;
    for (const int64_t id : ids) {
      if (const auto token = vocabulary_.token_of(id)) {
        tokens.emplace_back(*token);
      } else if (const auto added = added_contents_.find(id); added != added_contents_.end()) {
        tokens.push_back(added->second);
      }
    }
    return detokenizer_.join(std::move(tokens));
  }

  std::vector<int64_t> prefix() const override { return prefix_; }
  std::vector<int64_t> suffix() const override { return suffix_; }

  std::map<std::string, std::string> attachments() const override {
    return {{"tokenizer.json", text_}};
  }

 private:
  /// `tokenizers` ignores the ids that this list gives. A token takes its id in the vocabulary, or
  /// else the next one after it.
  void read_added_tokens(const Json& entries) {
    int32_t next_id = vocabulary_.size();
    std::unordered_map<std::string, int32_t> seen;
    for (const Json& entry : entries) {
      const std::string content = entry.at("content");
      if (content.empty()) continue;
      if (entry.value("single_word", false)) {
        fail("tokenizer.json: single_word on the added token {:?} is not supported", content);
      }
      const int32_t id =
          seen.try_emplace(content, vocabulary_.find(content).value_or(next_id)).first->second;
      next_id = std::max(next_id, id + 1);
      added_contents_[id] = content;
      const bool normalized = entry.at("normalized");
      AddedTokens& tokens = normalized ? normalized_tokens_ : raw_tokens_;
      std::string matched = normalized ? normalizer_.apply(content) : content;
      if (matched.empty()) continue;
      tokens.add({.content = std::move(matched),
                  .id = id,
                  .strips_left = entry.value("lstrip", false),
                  .strips_right = entry.value("rstrip", false)});
    }
  }

  std::string text_;
  Vocabulary vocabulary_;
  std::unique_ptr<SubwordModel> model_;
  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  Detokenizer detokenizer_;
  std::vector<int64_t> prefix_;
  std::vector<int64_t> suffix_;
  AddedTokens raw_tokens_;         ///< Matched before the text is normalized.
  AddedTokens normalized_tokens_;  ///< Matched after.
  std::unordered_map<int64_t, std::string> added_contents_;
};

/// Returns the tokens that transformers adds from the config because `tokenizer.json` lacks them.
std::map<int64_t, Json> tokens_only_in(const Json& config, const Json& listed) {
  std::set<std::string> known;
  for (const Json& entry : listed) known.insert(entry.at("content").get<std::string>());
  std::map<int64_t, Json> missing;
  for (const auto& [id, token] : member(config, "added_tokens_decoder").items()) {
    if (known.contains(token.at("content").get<std::string>())) continue;
    const bool is_special = token.value("special", false);
    Json entry = {{"id", parse_scalar(id)}, {"single_word", false},      {"lstrip", false},
                  {"rstrip", false},        {"normalized", !is_special}, {"special", is_special}};
    entry.update(token);
    missing[entry.at("id").get<int64_t>()] = entry;
  }
  return missing;
}

}  // namespace

std::shared_ptr<const Tokenizer> parse_tokenizer(std::string tokenizer_json,
                                                 std::string_view tokenizer_config_json) {
  try {
    TokenizerFile file = parse_tokenizer_file(tokenizer_json);
    const auto missing = tokens_only_in(parse_json(tokenizer_config_json, "tokenizer_config.json"),
                                        member(file.settings, "added_tokens"));
    if (!missing.empty()) {
      for (const auto& [id, token] : missing) file.settings["added_tokens"].push_back(token);
      Json whole = Json::parse(tokenizer_json);
      whole["added_tokens"] = file.settings["added_tokens"];
      tokenizer_json = whole.dump();
    }
    return std::make_shared<Pipeline>(std::move(file), std::move(tokenizer_json));
  } catch (const Json::exception& error) {
    std::string_view reason = first_line(error);
    reason.remove_prefix(reason.find(' ') + 1);  // Drops the tag, "[json.exception.KIND.NUMBER]".
    fail("tokenizer.json is malformed: {}", reason);
  }
}

std::shared_ptr<const Tokenizer> load_tokenizer(const std::filesystem::path& tokenizer_json) {
  const std::filesystem::path config = tokenizer_json.parent_path() / "tokenizer_config.json";
  std::error_code absent;
  return parse_tokenizer(read_file(tokenizer_json),
                         std::filesystem::exists(config, absent) ? read_text_file(config) : "{}");
}

}  // namespace torchsmash::hub
