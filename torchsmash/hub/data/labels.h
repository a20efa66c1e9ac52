#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace torchsmash::hub {

/// Returns whether a name is one that operating systems and archivers leave in a folder.
inline bool is_hidden(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX";
}

/// The labels of a set of files, as text.
struct Labels {
  std::vector<std::string> texts;  ///< It has one for each file, or is empty.
  std::set<std::string> classes;   ///< It includes classes with an empty folder.
  std::string origin;              ///< Says in the protocol where the labels came from.
};

/// Reads the folder's `labels.csv`, if it has one. `files` are relative to the folder, and each
/// needs a label.
std::optional<Labels> read_label_file(const std::filesystem::path& folder,
                                      const std::vector<std::filesystem::path>& files);

/// Takes the labels from the names of class folders. Either every file has a label, or none has.
Labels labels_from_folders(const std::filesystem::path& folder,
                           const std::vector<std::filesystem::path>& files);

/// Maps labels to class indices. A numeric label is its own index, and names are numbered in sorted
/// order, as in torchvision.
class ClassNumbers {
 public:
  /// All splits share one numbering.
  explicit ClassNumbers(const std::vector<Labels>& sets);

  /// Returns zero if the labels are numeric.
  int64_t named_classes() const { return std::ssize(names_); }

  int64_t operator[](const std::string& text) const;
  /// Describes the labels for the protocol. Returns an empty string if there are none.
  std::string describe(const Labels& labels) const;

 private:
  std::vector<std::string> names_;  ///< It is empty if the labels are numeric.
};

}  // namespace torchsmash::hub
