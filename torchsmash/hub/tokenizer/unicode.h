#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace torchsmash::hub {

// These functions take valid UTF-8.

/// Removes the first character of `text`, which is not empty, and returns its code point.
char32_t pop_character(std::string_view& text);

/// These return the number of bytes of Unicode white space at the start and at the end of `text`.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

/// Normalizes to NFC as of Unicode 9, which is the version that `tokenizers` applies.
std::string to_nfc(std::string_view text);

}  // namespace torchsmash::hub
