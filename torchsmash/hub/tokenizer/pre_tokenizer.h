#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash::hub {

/// SentencePiece's way to write spaces, which a pre-tokenizer applies and a decoder undoes.
struct Metaspace {
  explicit Metaspace(const nlohmann::json& step);

  std::string mark;    ///< The character that stands for a space.
  std::string scheme;  ///< Which pieces get a mark ahead of them: "always", "first" or "never".
};

/// Splits text into the words that the subword model encodes.
class PreTokenizer {
 public:
  explicit PreTokenizer(const nlohmann::json& settings);

  /// Whether the words are spelled in the alphabet of byte_level.h.
  bool is_byte_level() const { return is_byte_level_; }

  using Visitor = std::function<void(std::string_view word)>;

  /// `text` is valid UTF-8, and `is_first` if it starts the whole input. No word is empty.
  void for_each_word(std::string_view text, bool is_first, const Visitor& visit) const;

 private:
  void add_step(const nlohmann::json& step);
  void apply_from(size_t step, std::string_view text, bool is_first, const Visitor& visit) const;

  std::vector<std::function<void(std::string_view text, bool is_first, const Visitor&)>> steps_;
  bool is_byte_level_ = false;
};

}  // namespace torchsmash::hub
