// SentencePiece's Unigram model: the split whose tokens have the highest sum of log probabilities.
#include <algorithm>
#include <ranges>
#include <span>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/unicode.h"
#include "torchsmash/hub/tokenizer/vocabulary.h"

namespace torchsmash::hub {
namespace {

class Unigram final : public SubwordModel {
 public:
  Unigram(const TokenizerFile& file, const Vocabulary& vocabulary) : vocabulary_(vocabulary) {
    const nlohmann::json& model = member(file.settings, "model");
    if (file.scores.empty() || std::ssize(file.scores) != vocabulary.size())
      fail("tokenizer.json: a Unigram model's vocab must list tokens with their scores");
    falls_back_to_bytes_ = member(model, "byte_fallback") == true;
    if (const nlohmann::json& id = member(model, "unk_id"); !id.is_null()) {
      if (!id.is_number_unsigned() || id >= vocabulary.size())
        fail("tokenizer.json: unk_id is not in the vocabulary");
      unknown_ = id;
    }
    constexpr double kUnknownPenalty = 10;
    unknown_score_ = std::ranges::min(file.scores) - kUnknownPenalty;
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
      const std::string_view text = vocabulary.token_of(id).value_or("");
      if (!text.empty() && vocabulary.find(text) == id)
        sorted_.push_back({text, id, file.scores[id]});
    }
    std::ranges::sort(sorted_, {}, &Token::text);
  }

  void encode(std::string_view word, std::vector<int64_t>& ids) const override {
    const std::vector<Path> best = best_paths(word);
    std::vector<std::string_view> pieces;
    for (size_t end = word.size(); end > 0;) {
      size_t start = best[end].start;
      while (best[end].id == unknown_ && start > 0 && best[start].id == unknown_)
        start = best[start].start;
      pieces.push_back(word.substr(start, end - start));
      end = start;
    }
    for (const std::string_view piece : std::views::reverse(pieces)) {
      if (const auto id = vocabulary_.find(piece)) {
        ids.push_back(*id);
      } else if (!falls_back_to_bytes_ || !vocabulary_.append_bytes(piece, ids)) {
        if (unknown_ < 0) fail("the tokenizer has no token for {:?}, and no unk_id", piece);
        ids.push_back(unknown_);
      }
    }
  }

 private:
  struct Token {
    std::string_view text;
    int32_t id;
    double score;
  };

  /// The best split of a prefix of the word, given by its last token.
  struct Path {
    size_t start = std::string_view::npos;
    int32_t id = 0;
    double score = 0;
  };

  std::vector<Path> best_paths(std::string_view word) const {
    std::vector<Path> best(word.size() + 1);
    for (std::string_view rest = word; !rest.empty();) {
      const size_t start = word.size() - rest.size();
      const auto offer = [&](size_t length, int32_t id, double score) {
        const Path path{start, id, best[start].score + score};
        Path& known = best[start + length];
        if (known.start == std::string_view::npos || path.score > known.score) known = path;
      };
      const std::string_view character = pop_character_text(rest);
      // The tokens that start with a text are a range of `sorted_`, which that text itself leads.
      std::span<const Token> candidates = sorted_;
      for (size_t i = 0; start + i < word.size() && !candidates.empty(); ++i) {
        candidates = std::ranges::equal_range(
            candidates, static_cast<uint8_t>(word[start + i]), {},
            [i](const Token& token) { return static_cast<uint8_t>(token.text[i]); });
        if (candidates.empty() || candidates.front().text.size() != i + 1) continue;
        offer(i + 1, candidates.front().id, candidates.front().score);
        candidates = candidates.subspan(1);
      }
      if (!vocabulary_.find(character)) offer(character.size(), unknown_, unknown_score_);
    }
    return best;
  }

  const Vocabulary& vocabulary_;
  std::vector<Token> sorted_;
  int32_t unknown_ = -1;
  double unknown_score_ = 0;
  bool falls_back_to_bytes_ = false;
};

}  // namespace

std::unique_ptr<SubwordModel> unigram_model(const TokenizerFile& file,
                                            const Vocabulary& vocabulary) {
  return std::make_unique<Unigram>(file, vocabulary);
}

}  // namespace torchsmash::hub
