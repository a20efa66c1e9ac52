#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <set>
#include "torchsmash/base/progress.h"

namespace torchsmash::hub {

/// The files of one model: a folder on this machine, or a repository on the Hugging Face hub.
class Repository {
 public:
  virtual ~Repository() = default;

  /// The local path of the file `name`, downloaded if need be; nothing if there is no such file.
  virtual std::optional<std::filesystem::path> find(const std::string& name) = 0;

  /// The names, for `find`, of the files in one of its folders.
  virtual std::set<std::string> list(const std::string& folder) = 0;

  /// Whether there is a file `name`. Unlike `find`, it need not download the file.
  virtual bool contains(const std::string& name) { return find(name).has_value(); }
};

/// Opens an existing folder, or else a model id such as `owner/name` or `owner/name@revision`.
std::unique_ptr<Repository> open_repository(const std::string& source, ProgressCallback progress);

/// `model.safetensors`, or else every shard that `model.safetensors.index.json` lists.
/// `source` names the model in errors.
std::vector<std::filesystem::path> weight_files(Repository& repository, const std::string& source);

/// The files directly in `root / folder`, if there is one, by their names from `root`.
std::set<std::string> files_in(const std::filesystem::path& root, const std::string& folder);

}  // namespace torchsmash::hub
