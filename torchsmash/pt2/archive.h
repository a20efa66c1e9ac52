// Reads and writes `.pt2` archives. docs/file-format.md describes what torchsmash adds to them.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>

#include "torchsmash/base/attachments.h"
#include "torchsmash/pt2/method.h"

namespace torchsmash::pt2 {

inline constexpr const char* kManifestRecord = "torchsmash/manifest.json";
inline constexpr int kManifestVersion = 1;

/// An archive's records may take this much more than 100 times its size. The writer deflates no
/// more than this.
inline constexpr size_t kMaxDeflatedBytes = size_t{1} << 28;

inline std::string program_record(const std::string& method) {
  return "models/" + method + ".json";
}

inline std::string tensor_folder(bool of_constants) {
  return of_constants ? "data/constants/" : "data/weights/";
}

inline std::string index_record(const std::string& method, bool of_constants) {
  return tensor_folder(of_constants) + method +
         (of_constants ? "_constants_config.json" : "_weights_config.json");
}

struct Archive {
  /// Replaces each method by what `edit` makes of it, unless that returns nothing.
  void rewrite(const std::function<std::optional<Document>(const Method&)>& edit);

  /// Adds a method, which shares the tensors that it has in common with the others.
  void add(const Document& document);

  /// An empty name selects "model", or else "forward", or else the only one.
  const Method& method(const std::string& name) const;

  std::vector<std::shared_ptr<const Method>> methods = {};

  /// All other records, which are written back as they are. The indexes of tensors are here for the
  /// keys that torchsmash does not know.
  std::shared_ptr<const std::map<std::string, std::string>> records = nullptr;
  Attachments attachments = {};
  c10::Device device = c10::kCPU;
};

/// Loads compressed weights as packed ones. It unpickles nothing.
Archive read_archive(const std::filesystem::path& path, c10::Device device);

using ByteSink = std::function<void(std::span<const std::byte>)>;

/// `is_export` marks the file as a result of `export_float`.
void write_archive(const Archive& archive, bool is_export, const ByteSink& take);
void save_archive(const Archive& archive, const std::filesystem::path& path, bool is_export);

}  // namespace torchsmash::pt2
