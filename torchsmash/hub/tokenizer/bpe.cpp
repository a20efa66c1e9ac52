#include "torchsmash/hub/tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {
namespace {

/// A visible Latin-1 character stands for itself. The other bytes take U+0100 onwards, in order.
constexpr std::array<char32_t, 256> kCharacterOfByte = [] {
  std::array<char32_t, 256> characters = {};
  char32_t next = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = visible ? byte : next++;
  }
  return characters;
}();
static_assert(kCharacterOfByte[' '] == U'Ġ' && kCharacterOfByte[0xAD] == 0x143);

constexpr std::array<std::optional<char>, 0x144> kByteOfCharacter = [] {
  std::array<std::optional<char>, 0x144> bytes = {};
  for (int byte = 0; byte < 256; ++byte) bytes[kCharacterOfByte[byte]] = static_cast<char>(byte);
  return bytes;
}();

std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    const char32_t c = kCharacterOfByte[static_cast<uint8_t>(byte)];
    if (c >= 0x80) spelling += static_cast<char>(0xC0 | c >> 6);
    spelling += static_cast<char>(c >= 0x80 ? 0x80 | (c & 0x3F) : c);
  }
  return spelling;
}

/// A token that is not spelled in that alphabet is a special one, and stands for its own text.
std::string unspell(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const char32_t c = pop_character(rest);
    if (c >= kByteOfCharacter.size() || !kByteOfCharacter[c]) return std::string(spelling);
    bytes += *kByteOfCharacter[c];
  }
  return bytes;
}

constexpr uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

void check_model(const nlohmann::json& model) {
  if (!model.is_object()) fail("tokenizer.json describes no model");
  // Old files give no type, and only their merges tell them from other kinds.
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "untyped");
  if (type != "BPE") {
    fail("tokenizer.json: the {:?} model is not supported, only byte-level BPE", type);
  }
  for (const char* option :
       {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const nlohmann::json& value = member(model, option);
    const bool off = value.is_string() ? value.get<std::string>().empty()
                                       : value.is_null() || value == false || value == 0;
    if (!off) fail("tokenizer.json: BPE with {} is not supported, only byte-level BPE", option);
  }
  if (!member(model, "vocab").is_object() || !member(model, "merges").is_array()) {
    fail("tokenizer.json: the model lacks its vocab or its merges");
  }
}

}  // namespace

Bpe::Bpe(TokenizerFile& file) : tokens_(std::move(file.tokens)) {
  const nlohmann::json& model = member(file.settings, "model");
  check_model(model);
  fuses_unknown_ = member(model, "fuse_unk") == true;
  prefers_whole_words_ = member(model, "ignore_merges") == true;

  ids_.reserve(tokens_.size());
  spellings_.reserve(tokens_.size());
  for (size_t i = 0; i < tokens_.size(); ++i) {
    ids_[tokens_[i]] = file.ids[i];
    spellings_.emplace_back(file.ids[i], tokens_[i]);
  }
  std::ranges::sort(spellings_);
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = find(spell(std::string(1, static_cast<char>(byte))));
  }
  if (const nlohmann::json& unknown = member(model, "unk_token"); !unknown.is_null()) {
    // `tokenizers` looks for this token only once a byte needs it.
    const bool needed = std::ranges::any_of(byte_ids_, std::logical_not<>());
    if (needed) unknown_id_ = id_of(unknown.get<std::string>());
  }

  const StringList merges = std::move(file.merges);
  merges_.reserve(merges.size() / 2);
  std::string joined;
  for (size_t i = 0; i < merges.size(); i += 2) {
    const int32_t left = id_of(merges[i]);
    const int32_t right = id_of(merges[i + 1]);
    joined.assign(merges[i]).append(merges[i + 1]);
    merges_[pair_key(left, right)] = {.rank = static_cast<int32_t>(i / 2), .result = id_of(joined)};
  }
}

std::optional<int32_t> Bpe::find(std::string_view spelling) const {
  const auto found = ids_.find(spelling);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

int32_t Bpe::id_of(std::string_view spelling) const {
  const auto id = find(spelling);
  if (!id) fail("tokenizer.json uses the token {:?}, which is not in its vocabulary", spelling);
  return *id;
}

void Bpe::encode(std::string_view word, std::vector<int64_t>& ids) const {
  if (const auto whole = prefers_whole_words_ ? find(spell(word)) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  std::vector<int32_t> symbols = first_symbols(word);
  if (symbols.size() > 1) merge_all(symbols);
  ids.insert(ids.end(), symbols.begin(), symbols.end());
}

std::vector<int32_t> Bpe::first_symbols(std::string_view word) const {
  std::vector<int32_t> symbols;
  symbols.reserve(word.size());
  bool after_unknown = false;
  for (const char byte : word) {
    // With no unknown token, `tokenizers` drops a byte that the vocabulary lacks.
    const auto id = byte_ids_[static_cast<uint8_t>(byte)];
    if (id) {
      symbols.push_back(*id);
    } else if (unknown_id_ && !(fuses_unknown_ && after_unknown)) {
      symbols.push_back(*unknown_id_);
    }
    after_unknown = !id;
  }
  return symbols;
}

/// Merges the pair of lowest rank, the leftmost among equals, until none is left.
void Bpe::merge_all(std::vector<int32_t>& symbols) const {
  constexpr int32_t kMergedAway = -1;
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

std::optional<std::string> Bpe::decode(int64_t id) const {
  const auto found =
      std::ranges::lower_bound(spellings_, id, {}, [](const auto& entry) { return entry.first; });
  if (found == spellings_.end() || found->first != id) return std::nullopt;
  return unspell(found->second);
}

}  // namespace torchsmash::hub
