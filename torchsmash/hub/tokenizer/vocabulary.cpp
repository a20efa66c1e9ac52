#include "torchsmash/hub/tokenizer/vocabulary.h"

#include <algorithm>
#include <charconv>

#include "torchsmash/base/fail.h"

namespace torchsmash::hub {

Vocabulary::Vocabulary(StringList tokens, const std::vector<int32_t>& ids)
    : tokens_(std::move(tokens)) {
  ids_.reserve(tokens_.size());
  spellings_.reserve(tokens_.size());
  for (size_t i = 0; i < tokens_.size(); ++i) {
    ids_[tokens_[i]] = ids[i];
    spellings_.emplace_back(ids[i], tokens_[i]);
  }
  std::ranges::sort(spellings_);
}

std::optional<int32_t> Vocabulary::find(std::string_view token) const {
  const auto found = ids_.find(token);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

int32_t Vocabulary::id_of(std::string_view token) const {
  const auto id = find(token);
  if (!id) fail("tokenizer.json uses the token {:?}, which is not in its vocabulary", token);
  return *id;
}

std::optional<std::string_view> Vocabulary::token_of(int64_t id) const {
  const auto found =
      std::ranges::lower_bound(spellings_, id, {}, [](const auto& entry) { return entry.first; });
  if (found == spellings_.end() || found->first != id) return std::nullopt;
  return found->second;
}

bool Vocabulary::append_bytes(std::string_view text, std::vector<int64_t>& ids) const {
  const size_t before = ids.size();
  for (const char byte : text) {
    const auto id = find(fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte)));
    if (!id) {
      ids.resize(before);
      return false;
    }
    ids.push_back(*id);
  }
  return true;
}

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace torchsmash::hub
