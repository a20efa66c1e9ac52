#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace torchsmash::hub {

/// What systems and archivers leave in a folder.
inline bool is_hidden(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX";
}

struct Labels {
  std::vector<int64_t> classes;  ///< One for each file, or none.
  std::string origin;            ///< For the protocol.
};

/// From the folder's `labels.csv`, or else from its class folders. `files` are relative to it.
/// Either every file has a label, or none has.
Labels find_labels(const std::filesystem::path& folder,
                   const std::vector<std::filesystem::path>& files);

}  // namespace torchsmash::hub
