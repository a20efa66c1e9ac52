#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "torchsmash/base/attachments.h"

namespace torchsmash {

/// Turns text into token ids and back. `hub::load_tokenizer` makes one from a `tokenizer.json`.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// Returns the token ids of UTF-8 `text`, with no start or end token added.
  virtual std::vector<int64_t> encode(std::string_view text) const = 0;

  /// Returns the bytes that `ids` decode to. They can end in the middle of a UTF-8 character.
  virtual std::string decode(std::span<const int64_t> ids) const = 0;

  /// Returns the ids that the model expects before a prompt, such as a start token.
  virtual std::vector<int64_t> prefix() const { return {}; }

  /// Returns the ids that the model expects after a whole text, such as BERT's separator.
  virtual std::vector<int64_t> suffix() const { return {}; }

  /// Returns the files that a saved model needs to rebuild this tokenizer.
  virtual Attachments attachments() const { return {}; }
};

}  // namespace torchsmash
