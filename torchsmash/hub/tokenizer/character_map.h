#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash::hub {

/// SentencePiece's normalization rules, which `tokenizer.json` calls `Precompiled`.
class CharacterMap {
 public:
  /// The bytes hold the size of a double-array trie, the trie, and the replacements that its leaves
  /// point to, each of which ends in a zero byte.
  explicit CharacterMap(std::string_view base64);

  /// Takes and returns valid UTF-8.
  std::string operator()(std::string_view text) const;

 private:
  /// Returns the replacement of the shortest rule that `text` starts with.
  std::optional<std::string_view> replacement_of(std::string_view text) const;

  std::vector<uint32_t> trie_;
  std::string replacements_;
};

}  // namespace torchsmash::hub
