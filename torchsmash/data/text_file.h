#pragma once

#include <filesystem>
#include <string>

namespace torchsmash {

/// The prose in a file: all of it, or for JSON lines their `text` fields, with blank lines between.
/// Other structured data is refused, since its markup would be scored as prose.
std::string read_corpus(const std::filesystem::path& path);

}  // namespace torchsmash
