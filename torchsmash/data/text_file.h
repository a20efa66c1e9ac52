#pragma once

#include <filesystem>
#include <string>

namespace torchsmash {

/// Reads a text corpus: the whole file, or for JSON lines the `text` fields, joined by blank lines.
/// Other structured data is refused, since its markup would be scored as prose.
std::string read_corpus(const std::filesystem::path& path);

}  // namespace torchsmash
