#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace torchsmash::hub {

/// The offset of the first byte that is not part of a well-formed UTF-8 character.
std::optional<size_t> find_invalid_utf8(std::string_view text);

// The functions below take valid UTF-8.

/// Removes the first character of `text`, which is not empty, and returns its code point.
char32_t pop_character(std::string_view& text);

/// The number of bytes of Unicode white space at either end of `text`.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

/// Normalization form C as of Unicode 9, which is the version that `tokenizers` applies.
std::string to_nfc(std::string_view text);

}  // namespace torchsmash::hub
