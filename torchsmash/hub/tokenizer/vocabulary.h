#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {

/// The tokens of a `tokenizer.json`'s model, as the file spells them, and their ids.
class Vocabulary {
 public:
  Vocabulary(StringList tokens, const std::vector<int32_t>& ids);
  Vocabulary(const Vocabulary&) = delete;
  Vocabulary& operator=(const Vocabulary&) = delete;

  int32_t size() const { return static_cast<int32_t>(tokens_.size()); }

  std::optional<int32_t> find(std::string_view token) const;

  /// Throws if the vocabulary lacks the token.
  int32_t id_of(std::string_view token) const;

  std::optional<std::string_view> token_of(int64_t id) const;

  /// Appends the byte fallback's tokens for `text`, such as `<0x0A>`. If one is missing, it appends
  /// none and returns false.
  bool append_bytes(std::string_view text, std::vector<int64_t>& ids) const;

 private:
  StringList tokens_;
  std::unordered_map<std::string_view, int32_t> ids_;            ///< Views of `tokens_`.
  std::vector<std::pair<int32_t, std::string_view>> spellings_;  ///< Sorted; ids can have gaps.
};

/// Returns the byte that a token such as `<0x0A>` stands for.
std::optional<char> fallback_byte(std::string_view token);

/// Splits a word into tokens of a vocabulary, which must outlive it.
class SubwordModel {
 public:
  virtual ~SubwordModel() = default;

  /// Appends the ids of `word`, which is valid UTF-8 and not empty.
  virtual void encode(std::string_view word, std::vector<int64_t>& ids) const = 0;
};

std::unique_ptr<SubwordModel> bpe_model(const TokenizerFile& file, const Vocabulary& vocabulary);
std::unique_ptr<SubwordModel> unigram_model(const TokenizerFile& file,
                                            const Vocabulary& vocabulary);
std::unique_ptr<SubwordModel> word_piece_model(const TokenizerFile& file,
                                               const Vocabulary& vocabulary);

}  // namespace torchsmash::hub
