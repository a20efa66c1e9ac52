#include "torchsmash/base/csv.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

char separator_of(const std::string& text) {
  const auto lines_with = [&](char separator) {
    int64_t count = 0;
    for (size_t at = text.find(separator); at != std::string::npos;
         at = text.find(separator, text.find('\n', at)))
      ++count;
    return count;
  };
  // Where a comma is on as many lines as another, it is likelier to be part of a cell.
  return std::ranges::max({'\t', ';', '|', ','}, {}, lines_with);
}

/// Trims whitespace, including the no-break and zero-width spaces that pasted text brings.
std::string_view trim_cell(std::string_view cell) {
  for (size_t before = 0; before != cell.size();) {
    before = cell.size();
    cell = trim(cell);
    for (const std::string_view blank : {"\u00A0", "\u200B", "\u202F", "\u3000", "\uFEFF"}) {
      if (cell.starts_with(blank)) cell.remove_prefix(blank.size());
      if (cell.ends_with(blank)) cell.remove_suffix(blank.size());
    }
  }
  return cell;
}

}  // namespace

std::vector<CsvRow> read_csv(const std::filesystem::path& path) {
  const std::string text = read_text_file(path) + '\n';
  const char separator = separator_of(text);
  std::vector<CsvRow> rows;
  CsvRow row{.line = 1};
  std::string cell;
  bool is_quoted = false;
  size_t blanks = 0;  // How much of the cell's start is known to be blank.
  int64_t line = 1;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    line += c == '\n' ? 1 : 0;
    blanks = std::min(cell.size(), cell.find_first_not_of(" \t\n", blanks));
    if (c == '"' && is_quoted && text[i + 1] == '"') {
      cell += text[i++];
    } else if (c == '"' && (is_quoted || blanks == cell.size())) {
      is_quoted = !is_quoted;
    } else if (is_quoted || (c != separator && c != '\n')) {
      cell += c;
    } else {
      row.cells.emplace_back(trim_cell(std::exchange(cell, {})));
      if (c != '\n') continue;
      while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
      if (!row.cells.empty()) rows.push_back(row);
      row = {.line = line};
    }
  }
  if (is_quoted) fail("'{}', line {}: a quotation mark is not closed", path.string(), row.line);
  return rows;
}

}  // namespace torchsmash
