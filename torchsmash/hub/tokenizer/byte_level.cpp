#include "torchsmash/hub/tokenizer/byte_level.h"

#include <array>
#include <cstdint>
#include <optional>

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

}  // namespace

std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    const char32_t c = kCharacterOfByte[static_cast<uint8_t>(byte)];
    if (c >= 0x80) spelling += static_cast<char>(0xC0 | c >> 6);
    spelling += static_cast<char>(c >= 0x80 ? 0x80 | (c & 0x3F) : c);
  }
  return spelling;
}

std::string unspell(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const char32_t c = pop_character(rest);
    if (c >= kByteOfCharacter.size() || !kByteOfCharacter[c]) return std::string(spelling);
    bytes += *kByteOfCharacter[c];
  }
  return bytes;
}

}  // namespace torchsmash::hub
