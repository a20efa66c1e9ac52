#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "torchsmash/base/progress.h"

namespace torchsmash::hub {

/// One model's part of the cache that Python's `huggingface_hub` also reads and writes:
///
///     models--owner--name/refs/REVISION          holds a commit
///     models--owner--name/blobs/ETAG             a file's bytes
///     models--owner--name/snapshots/COMMIT/NAME  a relative link to a blob
///     models--owner--name/.no_exist/COMMIT/NAME  says that the commit has no such file
///     .locks/models--owner--name/ETAG.lock
///
/// Callers have checked that every argument is safe to use in a path.
class DownloadCache {
 public:
  DownloadCache(const std::filesystem::path& root, const std::string& repository);

  std::optional<std::string> commit_of(const std::string& revision) const;
  std::optional<std::filesystem::path> find(const std::string& commit,
                                            const std::string& name) const;
  bool is_missing(const std::string& commit, const std::string& name) const;

  /// These two only record facts for a later offline run, so a read-only cache is no error.
  void note_commit(const std::string& revision, const std::string& commit) const;
  void note_missing(const std::string& commit, const std::string& name) const;

  std::filesystem::path snapshot(const std::string& commit) const;
  std::filesystem::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  std::filesystem::path lock(const std::string& etag) const;

  /// Makes the blob appear as `name` in the commit's snapshot, and returns that path.
  std::filesystem::path link(const std::string& commit, const std::string& name,
                             const std::string& etag) const;

 private:
  std::filesystem::path folder_;
};

/// Checks a file against its ETag, which for a large file is its SHA-256. Any other ETag passes.
bool has_hash(const std::filesystem::path& path, const std::string& etag);

/// An open file, created with its folders if need be, that is only ever appended to.
class AppendFile {
 public:
  explicit AppendFile(std::filesystem::path path);
  AppendFile(const AppendFile&) = delete;
  AppendFile& operator=(const AppendFile&) = delete;
  ~AppendFile();

  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();

  /// Flushes the file to the disk, and then gives it its final name.
  void move_to(const std::filesystem::path& destination);

  /// Waits for an exclusive `flock`, which is held until the file is closed. It reports `stage`
  /// while it waits, so that the caller can cancel.
  void lock(std::string_view stage, const ProgressCallback& progress);

 private:
  [[noreturn]] void fail_to(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace torchsmash::hub
