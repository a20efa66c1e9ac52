#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace torchsmash {

struct CsvRow {
  int64_t line = 0;
  std::vector<std::string> cells;  ///< Trimmed, and without empty ones at the end.
};

/// Returns the non-empty rows. The separator is whichever of comma, semicolon, tab and bar occurs
/// on the most lines.
std::vector<CsvRow> read_csv(const std::filesystem::path& path);

}  // namespace torchsmash
