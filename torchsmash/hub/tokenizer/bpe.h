#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {

/// A byte-level BPE vocabulary and its merges. The file spells each byte as a printable character,
/// such as `Ġ` for a space.
class Bpe {
 public:
  /// Moves the vocabulary and the merges out of `file`.
  explicit Bpe(TokenizerFile& file);
  Bpe(const Bpe&) = delete;
  Bpe& operator=(const Bpe&) = delete;

  int32_t size() const { return static_cast<int32_t>(ids_.size()); }

  /// Returns the id of a token, given as the file spells it.
  std::optional<int32_t> find(std::string_view spelling) const;

  /// Appends the ids of one word, in O(n log n) time.
  void encode(std::string_view word, std::vector<int64_t>& ids) const;

  /// Returns the bytes of a token, if the vocabulary has that id.
  std::optional<std::string> decode(int64_t id) const;

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  int32_t id_of(std::string_view spelling) const;
  std::vector<int32_t> first_symbols(std::string_view word) const;
  void merge_all(std::vector<int32_t>& symbols) const;

  StringList tokens_;
  std::unordered_map<std::string_view, int32_t> ids_;            ///< Views of `tokens_`.
  std::vector<std::pair<int32_t, std::string_view>> spellings_;  ///< Sorted; ids can have gaps.
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<std::optional<int32_t>, 256> byte_ids_;
  std::optional<int32_t> unknown_id_;
  bool fuses_unknown_ = false;
  bool prefers_whole_words_ = false;
};

}  // namespace torchsmash::hub
