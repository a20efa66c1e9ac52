#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace torchsmash {

/// A file open for reading at any offset.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  int64_t size() const { return size_; }
  void read(int64_t offset, std::span<std::byte> out) const;

  /// The first `count` bytes, or all if there are fewer.
  std::string start(int64_t count) const;
  /// The whole file, in memory that the system fills and frees as needed. A write to that memory
  /// does not reach the file.
  std::shared_ptr<std::byte> map() const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

/// Writes to a file beside `path`, which is untouched until `commit`. That file has no name where
/// the file system allows it, so that even a kill leaves nothing behind.
class OutputFile {
 public:
  /// Creates missing parent folders, writes through a symbolic link, and refuses a read-only file.
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  friend class ScratchFile;
  /// Sets `temporary_` to a name that `create` succeeds with.
  void take_temporary_name(const std::function<bool(const char*)>& create);
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

/// A file without a name, on the disk where `output` will be, for what does not fit in memory.
class ScratchFile {
 public:
  explicit ScratchFile(const std::filesystem::path& output);

  /// Returns where the bytes start.
  int64_t append(std::span<const std::byte> bytes);
  void read(int64_t offset, std::span<std::byte> out) const;

 private:
  OutputFile out_;
  int64_t size_ = 0;
};

bool is_read_only(const std::filesystem::path& path);

/// After following links. Neither path need exist.
bool is_same_place(const std::filesystem::path& one, const std::filesystem::path& other);

/// Throws if writing `output` would replace `input`.
void refuse_to_replace(const std::filesystem::path& input, const std::filesystem::path& output);

/// Replaces `path`, or leaves it as it was.
void write_whole_file(const std::filesystem::path& path, std::string_view bytes);

/// The bytes of a file or pipe, up to `max_bytes` of them.
std::string read_file(const std::filesystem::path& path, int64_t max_bytes = INT64_MAX);

}  // namespace torchsmash
