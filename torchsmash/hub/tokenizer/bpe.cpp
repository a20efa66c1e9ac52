// Byte-pair encoding, over the characters of a word.
#include <algorithm>
#include <functional>
#include <queue>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/unicode.h"
#include "torchsmash/hub/tokenizer/vocabulary.h"

namespace torchsmash::hub {
namespace {

constexpr uint64_t pair_key(int64_t left, int64_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint64_t>(right);
}

class Bpe final : public SubwordModel {
 public:
  Bpe(const TokenizerFile& file, const Vocabulary& vocabulary);

  /// It takes O(n log n) time.
  void encode(std::string_view word, std::vector<int64_t>& ids) const override;

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  std::vector<int64_t> first_symbols(std::string_view word) const;
  void merge_all(std::vector<int64_t>& symbols) const;

  const Vocabulary& vocabulary_;
  std::unordered_map<uint64_t, Merge> merges_;
  std::optional<std::string> unknown_;  ///< The vocabulary needs it only once a text does.
  bool fuses_unknown_ = false;
  bool falls_back_to_bytes_ = false;
  bool prefers_whole_words_ = false;
};

Bpe::Bpe(const TokenizerFile& file, const Vocabulary& vocabulary) : vocabulary_(vocabulary) {
  const nlohmann::json& model = member(file.settings, "model");
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const nlohmann::json& value = member(model, option);
    const bool off = value.is_string() ? value.get<std::string>().empty()
                                       : value.is_null() || value == false || value == 0;
    if (!off) fail("tokenizer.json: BPE with {} is not supported", option);
  }
  if (!member(model, "vocab").is_object() || !member(model, "merges").is_array())
    fail("tokenizer.json: the model lacks its vocab or its merges");
  fuses_unknown_ = member(model, "fuse_unk") == true;
  falls_back_to_bytes_ = member(model, "byte_fallback") == true;
  prefers_whole_words_ = member(model, "ignore_merges") == true;
  if (!member(model, "unk_token").is_null()) unknown_ = model.at("unk_token").get<std::string>();

  merges_.reserve(file.merges.size() / 2);
  std::string joined;
  for (size_t i = 0; i < file.merges.size(); i += 2) {
    const int32_t left = vocabulary.id_of(file.merges[i]);
    const int32_t right = vocabulary.id_of(file.merges[i + 1]);
    joined.assign(file.merges[i]).append(file.merges[i + 1]);
    merges_[pair_key(left, right)] = {static_cast<int32_t>(i / 2), vocabulary.id_of(joined)};
  }
}

void Bpe::encode(std::string_view word, std::vector<int64_t>& ids) const {
  if (const auto whole = prefers_whole_words_ ? vocabulary_.find(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  std::vector<int64_t> symbols = first_symbols(word);
  if (symbols.size() > 1) merge_all(symbols);
  ids.insert(ids.end(), symbols.begin(), symbols.end());
}

std::vector<int64_t> Bpe::first_symbols(std::string_view word) const {
  std::vector<int64_t> symbols;
  symbols.reserve(word.size());
  for (bool after_unknown = false; !word.empty();) {
    const std::string_view character = pop_character_text(word);
    const auto id = vocabulary_.find(character);
    if (id) symbols.push_back(*id);
    const bool is_known =
        id || (falls_back_to_bytes_ && vocabulary_.append_bytes(character, symbols));
    // With no unknown token, `tokenizers` drops the character.
    if (!is_known && unknown_ && !(fuses_unknown_ && after_unknown))
      symbols.push_back(vocabulary_.id_of(*unknown_));
    after_unknown = !is_known;
  }
  return symbols;
}

/// Merges the pair of lowest rank, the leftmost among equals, until none is left.
void Bpe::merge_all(std::vector<int64_t>& symbols) const {
  constexpr int64_t kMergedAway = -1;
  const size_t end = symbols.size();
  struct Neighbours {
    size_t previous;
    size_t next;
  };
  std::vector<Neighbours> links(end);
  for (size_t i = 0; i < end; ++i) links[i] = {.previous = i == 0 ? end : i - 1, .next = i + 1};

  const auto merge_at = [&](size_t left) -> const Merge* {
    if (left == end || symbols[left] == kMergedAway || links[left].next == end) return nullptr;
    const auto found = merges_.find(pair_key(symbols[left], symbols[links[left].next]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using Candidate = std::pair<int32_t, size_t>;  // Rank and position.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto consider = [&](size_t left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };

  for (size_t i = 0; i < end; ++i) consider(i);
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // An earlier merge changed the pair.
    const size_t right = links[left].next;
    symbols[left] = merge->result;
    symbols[right] = kMergedAway;
    links[left].next = links[right].next;
    if (links[left].next != end) links[links[left].next].previous = left;
    consider(links[left].previous);
    consider(left);
  }
  std::erase(symbols, kMergedAway);
}

}  // namespace

std::unique_ptr<SubwordModel> bpe_model(const TokenizerFile& file, const Vocabulary& vocabulary) {
  return std::make_unique<Bpe>(file, vocabulary);
}

}  // namespace torchsmash::hub
