// BERT's WordPiece: the longest token at the start of the word, again and again.
#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/unicode.h"
#include "torchsmash/hub/tokenizer/vocabulary.h"

namespace torchsmash::hub {
namespace {

class WordPiece final : public SubwordModel {
 public:
  WordPiece(const nlohmann::json& model, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        continuation_(model.at("continuing_subword_prefix")),
        max_characters_(count_in(model, "max_input_chars_per_word", 100)),
        unknown_(vocabulary.id_of(model.at("unk_token").get<std::string>())) {}

  void encode(std::string_view word, std::vector<int64_t>& ids) const override {
    const size_t before = ids.size();
    if (append_pieces(word, ids)) return;
    ids.resize(before);
    ids.push_back(unknown_);
  }

 private:
  bool append_pieces(std::string_view word, std::vector<int64_t>& ids) const {
    std::vector<size_t> bounds = {0};
    for (std::string_view rest = word; !rest.empty();) {
      if (bounds.size() > max_characters_) return false;
      bounds.push_back(bounds.back() + pop_character_text(rest).size());
    }
    std::string piece;
    for (size_t first = 0, end = bounds.size() - 1; first + 1 < bounds.size();) {
      if (end == first) return false;
      piece.assign(first == 0 ? "" : continuation_)
          .append(word.substr(bounds[first], bounds[end] - bounds[first]));
      if (const auto id = vocabulary_.find(piece)) {
        ids.push_back(*id);
        first = std::exchange(end, bounds.size() - 1);
      } else {
        --end;
      }
    }
    return true;
  }

  const Vocabulary& vocabulary_;
  std::string continuation_;  ///< Starts each token that does not start a word.
  size_t max_characters_;
  int32_t unknown_;
};

}  // namespace

std::unique_ptr<SubwordModel> word_piece_model(const TokenizerFile& file,
                                               const Vocabulary& vocabulary) {
  return std::make_unique<WordPiece>(member(file.settings, "model"), vocabulary);
}

}  // namespace torchsmash::hub
