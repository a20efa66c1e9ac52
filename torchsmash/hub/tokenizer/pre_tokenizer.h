#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "torchsmash/hub/tokenizer/pattern.h"

namespace torchsmash::hub {

/// Splits text into the words within which BPE merges apply.
class PreTokenizer {
 public:
  /// Takes any number of `Split` and `Digits` steps, followed by one `ByteLevel`.
  explicit PreTokenizer(const nlohmann::json& settings);

  using Visitor = std::function<void(std::string_view word)>;

  /// `text` is valid UTF-8. No word is empty.
  void for_each_word(std::string_view text, const Visitor& visit) const;

 private:
  struct Split {
    Pattern pattern;
    bool keeps_matches = true;
    bool keeps_gaps = true;
  };

  static Split read_split(const nlohmann::json& step);
  void apply_from(size_t step, std::string_view text, const Visitor& visit) const;
  void apply_byte_level(std::string_view text, const Visitor& visit) const;

  std::vector<Split> splits_;
  bool adds_prefix_space_ = false;
  std::optional<Pattern> word_pattern_;
};

}  // namespace torchsmash::hub
