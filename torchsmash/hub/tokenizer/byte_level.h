// The alphabet in which a byte-level BPE spells each byte as a printable character, such as `Ġ` for
// a space.
#pragma once

#include <string>
#include <string_view>

namespace torchsmash::hub {

std::string spell(std::string_view bytes);

/// Takes valid UTF-8. A token that is not spelled in the alphabet stands for its own text.
std::string unspell(std::string_view spelling);

}  // namespace torchsmash::hub
