#include "torchsmash/hub/tokenizer/character_map.h"

#include <openssl/evp.h>

#include <climits>
#include <cstring>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {
namespace {

[[noreturn]] void refuse_character_map() {
  fail("tokenizer.json: precompiled_charsmap is damaged");
}

}  // namespace

CharacterMap::CharacterMap(std::string_view base64) {
  if (base64.size() > INT_MAX) refuse_character_map();
  std::string bytes(base64.size(), '\0');
  const int length = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                     reinterpret_cast<const unsigned char*>(base64.data()),
                                     static_cast<int>(base64.size()));
  uint32_t trie_bytes = 0;
  if (length < 4) refuse_character_map();
  std::memcpy(&trie_bytes, bytes.data(), 4);
  if (trie_bytes < 4 || trie_bytes > static_cast<uint32_t>(length) - 4) refuse_character_map();
  trie_.resize(trie_bytes / 4);
  std::memcpy(trie_.data(), &bytes[4], 4 * trie_.size());
  replacements_ = bytes.substr(4 + trie_bytes, length - 4 - trie_bytes);
}

std::optional<std::string_view> CharacterMap::replacement_of(std::string_view text) const {
  constexpr uint32_t kIsLeaf = 1U << 31U;
  constexpr uint32_t kHasLeaf = 1U << 8U;
  constexpr uint32_t kHasLongOffset = 1U << 9U;
  const auto unit_at = [&](uint32_t node) {
    if (node >= trie_.size()) refuse_character_map();
    return trie_[node];
  };
  const auto offset_of = [](uint32_t unit) {
    return unit >> 10U << ((unit & kHasLongOffset) != 0 ? 8U : 0U);
  };
  uint32_t node = offset_of(trie_[0]);
  for (const char signed_byte : text) {
    const auto byte = static_cast<uint8_t>(signed_byte);
    if (byte == 0) break;
    const uint32_t unit = unit_at(node ^= byte);
    if ((unit & (kIsLeaf | UINT8_MAX)) != byte) break;
    node ^= offset_of(unit);
    if ((unit & kHasLeaf) == 0) continue;
    const uint32_t start = unit_at(node) & ~kIsLeaf;
    if (start >= replacements_.size() || find_invalid_utf8(&replacements_[start]))
      refuse_character_map();
    return &replacements_[start];
  }
  return std::nullopt;
}

// As in `tokenizers`, a rule for the start of a short grapheme replaces all of it.
std::string CharacterMap::operator()(std::string_view text) const {
  constexpr size_t kShortBytes = 5;
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    std::string_view grapheme = pop_grapheme(text);
    if (const auto whole =
            grapheme.size() <= kShortBytes ? replacement_of(grapheme) : std::nullopt) {
      result += *whole;
      continue;
    }
    while (!grapheme.empty()) {
      const std::string_view character = pop_character_text(grapheme);
      result += replacement_of(character).value_or(character);
    }
  }
  return result;
}

}  // namespace torchsmash::hub
