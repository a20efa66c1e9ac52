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

  /// The ids of UTF-8 `text`, with no start or end token added.
  virtual std::vector<int64_t> encode(std::string_view text) const = 0;

  /// The bytes that `ids` stand for. They can end in the middle of a UTF-8 character.
  virtual std::string decode(std::span<const int64_t> ids) const = 0;

  /// The ids that the model expects ahead of a prompt, such as a start token.
  virtual std::vector<int64_t> prefix() const { return {}; }

  /// What to store inside a saved model so that this tokenizer can be rebuilt.
  virtual Attachments attachments() const { return {}; }
};

}  // namespace torchsmash
