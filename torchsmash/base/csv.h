#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace torchsmash {

struct CsvRow {
  int64_t line = 0;
  std::vector<std::string> cells;  ///< Trimmed, and without empty ones at the end.
};

/// The rows that are not empty. The separator is the comma, semicolon, tab or bar that is on the
/// most lines.
std::vector<CsvRow> read_csv(const std::filesystem::path& path);

}  // namespace torchsmash
