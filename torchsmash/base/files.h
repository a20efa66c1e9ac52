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

  /// Returns the first `count` bytes, or the whole file if it is shorter.
  std::string start(int64_t count) const;
  /// Memory-maps the whole file. The mapping is private, so writes to it do not reach the file.
  std::shared_ptr<std::byte> map() const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

/// Writes a file atomically: data goes to a temporary file beside `path`, which is untouched until
/// `commit`. The temporary file is unnamed where the file system allows, so that even a killed
/// process leaves nothing behind.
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

/// An unnamed file on the same disk as `output`, for data that does not fit in memory.
class ScratchFile {
 public:
  explicit ScratchFile(const std::filesystem::path& output);

  /// Returns the offset of the appended bytes.
  int64_t append(std::span<const std::byte> bytes);
  void read(int64_t offset, std::span<std::byte> out) const;

 private:
  OutputFile out_;
  int64_t size_ = 0;
};

bool is_read_only(const std::filesystem::path& path);

/// Compares two paths after resolving symbolic links. Neither path need exist.
bool is_same_place(const std::filesystem::path& one, const std::filesystem::path& other);

/// Throws if writing `output` would replace `input`.
void refuse_to_replace(const std::filesystem::path& input, const std::filesystem::path& output);

/// Replaces `path` atomically, and leaves it unchanged on failure.
void write_whole_file(const std::filesystem::path& path, std::string_view bytes);

/// Reads at most `max_bytes` from a file or pipe.
std::string read_file(const std::filesystem::path& path, int64_t max_bytes = INT64_MAX);

}  // namespace torchsmash
