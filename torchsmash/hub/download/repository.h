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

  /// Returns the local path of the file `name`, downloaded if need be, or nothing if it is missing.
  virtual std::optional<std::filesystem::path> find(const std::string& name) = 0;

  /// Lists the files in one of the repository's folders, by the names that `find` takes.
  virtual std::set<std::string> list(const std::string& folder) = 0;

  /// Returns whether the file `name` exists. Unlike `find`, it need not download the file.
  virtual bool contains(const std::string& name) { return find(name).has_value(); }
};

/// Opens an existing folder, or else a model id such as `owner/name` or `owner/name@revision`.
std::unique_ptr<Repository> open_repository(const std::string& source, ProgressCallback progress);

/// Returns `model.safetensors`, or else every shard that `model.safetensors.index.json` lists.
/// `source` names the model in errors.
std::vector<std::filesystem::path> weight_files(Repository& repository, const std::string& source);

/// Returns whether `path` is a regular file. An unreadable path counts as absent.
bool is_file(const std::filesystem::path& path);

/// Lists the files directly in `root / folder`, if that exists, by their paths relative to `root`.
std::set<std::string> files_in(const std::filesystem::path& root, const std::string& folder);

/// The folder that holds a model's chat templates other than the default one.
inline constexpr const char* kChatTemplatesFolder = "additional_chat_templates";

/// Returns the name of the chat template in `file`, or an empty string if it is no such file.
inline std::string chat_template_name(const std::filesystem::path& file) {
  return file.parent_path() == kChatTemplatesFolder && file.extension() == ".jinja"
             ? file.stem().string()
             : "";
}

}  // namespace torchsmash::hub
