#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace torchsmash::hub {

/// What systems and archivers leave in a folder.
inline bool is_hidden(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX";
}

/// As people wrote them.
struct Labels {
  std::vector<std::string> texts;  ///< One for each file, or none.
  std::set<std::string> classes;   ///< Those too that have only an empty folder.
  std::string origin;              ///< For the protocol.
};

/// From the folder's `labels.csv`, if it has one. `files` are relative to it, and each needs a
/// label.
std::optional<Labels> read_label_file(const std::filesystem::path& folder,
                                      const std::vector<std::filesystem::path>& files);

/// From the class folders. Either every file has a label, or none has.
Labels labels_from_folders(const std::filesystem::path& folder,
                           const std::vector<std::filesystem::path>& files);

/// Numbers stand for themselves. Names are numbered in sorted order, as torchvision does.
class ClassNumbers {
 public:
  /// One numbering serves all the sets.
  explicit ClassNumbers(const std::vector<Labels>& sets);

  /// Zero if the labels are numbers themselves.
  int64_t named_classes() const { return std::ssize(names_); }

  int64_t operator[](const std::string& text) const;
  /// For the protocol; empty if the set has no labels.
  std::string describe(const Labels& labels) const;

 private:
  std::vector<std::string> names_;  ///< Empty for numbers.
};

}  // namespace torchsmash::hub
