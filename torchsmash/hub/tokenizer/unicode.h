#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace torchsmash::hub {

// These functions take valid UTF-8.

/// Removes the first character of `text`, which is not empty, and returns its code point.
char32_t pop_character(std::string_view& text);

/// These remove the first character or grapheme cluster of such a text, and return its bytes.
std::string_view pop_character_text(std::string_view& text);
std::string_view pop_grapheme(std::string_view& text);

void append_character(char32_t c, std::string& out);

bool is_space(char32_t c);

/// These follow Unicode 8, as `tokenizers` does. Controls include format and private characters,
/// and punctuation includes all of ASCII's symbols.
bool is_control(char32_t c);
bool is_punctuation(char32_t c);

/// These return the number of bytes of Unicode white space at the start and at the end of `text`.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

/// Normalizes to NFC as of Unicode 9, which is the version that `tokenizers` applies.
std::string to_nfc(std::string_view text);

/// Normalizes to NFD, and drops the non-spacing marks.
std::string without_accents(std::string_view text);

std::string to_lowercase(std::string_view text);

}  // namespace torchsmash::hub
