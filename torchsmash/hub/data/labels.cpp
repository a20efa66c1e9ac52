#include "torchsmash/hub/data/labels.h"

#include <algorithm>
#include <map>

#include "torchsmash/base/csv.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/options.h"
#include "torchsmash/base/text.h"
#include "torchsmash/data/batch.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

std::optional<int64_t> class_number(const std::string& text) {
  const auto number = Option{"label", 0, "", {}, kIgnoredLabel, INT64_MAX}.parse(text);
  if (!number || (*number < 0 && *number != kIgnoredLabel)) return std::nullopt;
  return number->get<int64_t>();
}

/// Normalizes to NFC, because macOS stores file names with decomposed accents.
std::string composed(const std::string& text) { return to_nfc(valid_utf8(text)); }

class LabelFile {
 public:
  LabelFile(const fs::path& path, const std::vector<fs::path>& files)
      : name_(path.string()), files_(files), texts_(files.size()) {
    for (size_t i = 0; i < files.size(); ++i) places_[composed(files[i].generic_string())] = i;
    for (const CsvRow& row : read_csv(path)) {
      if (label_column_) {
        add(row);
      } else if (!read_header(row)) {
        guess_columns(row);
      }
    }
    if (!label_column_ && !files.empty())
      fail("no row of '{}' names a file of its folder; a row should look like {:?}", name_,
           files[0].generic_string() + ",3");
  }

  Labels labels() const {
    const auto missing = std::ranges::find(texts_, "");
    if (missing != texts_.end()) {
      fail("'{}' has no label for '{}' ({} of {} files lack one)", name_,
           files_[missing - texts_.begin()].string(), std::ranges::count(texts_, ""),
           texts_.size());
    }
    return {texts_, {texts_.begin(), texts_.end()}, "labels.csv"};
  }

 private:
  std::optional<size_t> place_of(std::string file) const {
    std::ranges::replace(file, '\\', '/');
    const auto found = places_.find(composed(fs::path(file).lexically_normal().generic_string()));
    return found == places_.end() ? std::nullopt : std::optional(found->second);
  }

  bool read_header(const CsvRow& row) {
    const auto column =
        [&](std::initializer_list<std::string_view> titles) -> std::optional<size_t> {
      for (const std::string_view title : titles) {
        const auto found = std::ranges::find(row.cells, title, normalized);
        if (found != row.cells.end()) return found - row.cells.begin();
      }
      return std::nullopt;
    };
    const auto file = column({"file", "filename", "file_name", "path", "image"});
    if (!file) return false;
    file_column_ = *file;
    label_column_ = column({"label", "class", "target"});
    return label_column_.has_value();
  }

  /// Rows before the first one that names a file are skipped as titles.
  void guess_columns(const CsvRow& row) {
    const auto file = std::ranges::find_if(
        row.cells, [&](const std::string& cell) { return place_of(cell).has_value(); });
    if (file == row.cells.end()) return;
    if (row.cells.size() != 2)
      fail("'{}', line {}: it needs two columns, or a header that names the columns file and label",
           name_, row.line);
    file_column_ = file - row.cells.begin();
    label_column_ = 1 - file_column_;
    add(row);
  }

  void add(const CsvRow& row) {
    const auto cell = [&](size_t column) {
      return column < row.cells.size() ? row.cells[column] : "";
    };
    const std::string file = cell(file_column_);
    const std::string label = composed(cell(*label_column_));
    const std::optional<size_t> place = place_of(file);
    if (!place) fail("'{}', line {}: the folder has no image or sound {:?}", name_, row.line, file);
    if (label.empty()) fail("'{}', line {}: {:?} has no label", name_, row.line, file);
    const bool is_number = class_number(label).has_value();
    if (!is_number && label.find_first_not_of("0123456789+-.,eE% ") == std::string::npos &&
        label != "e" && label != "E")
      fail("'{}', line {}: the label {:?} is no class; write a whole number from 0 on", name_,
           row.line, label);
    if (!first_) first_ = {row.line, {label}};
    if (class_number(first_->cells[0]).has_value() != is_number)
      fail("'{}' mixes names with numbers: {:?} on line {}, and {:?} on line {}", name_,
           first_->cells[0], first_->line, label, row.line);
    if (!texts_[*place].empty() && texts_[*place] != label)
      fail("'{}', line {}: {:?} has the label {:?} already", name_, row.line, file, texts_[*place]);
    texts_[*place] = label;
  }

  std::string name_;
  const std::vector<fs::path>& files_;
  std::vector<std::string> texts_;
  std::map<std::string, size_t> places_;
  size_t file_column_ = 0;
  std::optional<size_t> label_column_;
  std::optional<CsvRow> first_;  ///< Holds the first label and its line number.
};

}  // namespace

std::optional<Labels> read_label_file(const fs::path& folder, const std::vector<fs::path>& files) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (normalized(entry.path().filename().string()) == "labels.csv")
      return LabelFile(entry.path(), files).labels();
  }
  return std::nullopt;
}

Labels labels_from_folders(const fs::path& folder, const std::vector<fs::path>& files) {
  Labels labels{.origin = "class folders"};
  if (std::ranges::none_of(files, &fs::path::has_parent_path)) return labels;
  for (const fs::path& file : files) {
    if (!file.has_parent_path())
      fail("'{}' is in no class folder, as other files are, so it has no label",
           (folder / file).string());
    labels.classes.insert(labels.texts.emplace_back(file.begin()->string()));
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (entry.is_directory() && !is_hidden(name) && fs::is_empty(entry))
      labels.classes.insert(name);
  }
  return labels;
}

ClassNumbers::ClassNumbers(const std::vector<Labels>& sets) {
  std::set<std::string> all;
  bool are_numbers = true;
  for (const Labels& labels : sets) {
    all.insert(labels.classes.begin(), labels.classes.end());
    are_numbers = are_numbers && std::ranges::all_of(labels.texts, [](const auto& text) {
                    return class_number(text).has_value();
                  });
  }
  if (are_numbers) return;
  names_.assign(all.begin(), all.end());
  // A typo would become a class of its own, and shift the indices of the others.
  std::map<std::string, std::string> spellings;
  for (const std::string& name : names_) {
    std::string plain = normalized(composed(name));
    if (plain.ends_with('.')) plain.pop_back();
    // Single letters, as in handwriting, do differ by case.
    const auto [other, is_new] = spellings.try_emplace(plain, name);
    if (!is_new && name.size() > 1)
      fail("the classes {:?} and {:?} differ only in spelling; write them alike, or use numbers",
           other->second, name);
  }
}

int64_t ClassNumbers::operator[](const std::string& text) const {
  return names_.empty() ? *class_number(text)
                        : std::ranges::lower_bound(names_, text) - names_.begin();
}

std::string ClassNumbers::describe(const Labels& labels) const {
  if (labels.texts.empty() || names_.size() == 1) return {};  // A single name gives no class.
  return names_.empty() ? labels.origin
                        : fmt::format("{}, {} names in sorted order", labels.origin, names_.size());
}

}  // namespace torchsmash::hub
