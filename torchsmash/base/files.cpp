#include "torchsmash/base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace fs = std::filesystem;
namespace {

std::string errno_text() { return std::generic_category().message(errno); }

void refuse_folder(const fs::path& path) {
  std::error_code unreadable;
  if (fs::is_directory(path, unreadable)) fail("'{}' is a folder, not a file", path.string());
}

void read_at(int descriptor, const fs::path& path, int64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_system("cannot read '{}': {}", path.string(), errno_text());
    if (count == 0) fail_system("'{}' became shorter while it was being read", path.string());
    offset += count;
    out = out.subspan(count);
  }
}

/// Follows a chain of symbolic links to its end, which need not exist.
fs::path link_target(fs::path path) {
  constexpr int kMaxLinks = 40;
  std::error_code absent;
  for (int links = 0; fs::is_symlink(path, absent); ++links) {
    if (links == kMaxLinks) fail("'{}' is in a loop of symbolic links", path.string());
    path = path.parent_path() / fs::read_symlink(path);
  }
  return path;
}

constexpr const char* kOpenFiles = "/proc/self/fd";

/// Opens an unnamed file that can be linked later. Returns a negative value where that is
/// unsupported.
int open_nameless([[maybe_unused]] const fs::path& folder) {
#ifdef O_TMPFILE
  if (::access(kOpenFiles, X_OK) == 0)
    return ::open((folder / ".").c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, 0666);
#endif
  return -1;
}

}  // namespace

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  refuse_folder(path_);
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) fail("cannot open '{}': {}", path_.string(), errno_text());
  struct stat status = {};
  if (::fstat(descriptor_, &status) == 0) size_ = status.st_size;
}

InputFile::~InputFile() { ::close(descriptor_); }

void InputFile::read(int64_t offset, std::span<std::byte> out) const {
  read_at(descriptor_, path_, offset, out);
}

std::shared_ptr<std::byte> InputFile::map() const {
  // Without MAP_NORESERVE, a writable mapping could be no larger than memory.
  void* const start =
      ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  if (start == MAP_FAILED) fail_system("cannot map '{}': {}", path_.string(), errno_text());
  return {static_cast<std::byte*>(start), [size = size_](void* bytes) { ::munmap(bytes, size); }};
}

std::string InputFile::start(int64_t count) const {
  std::string bytes(std::min(size_, count), '\0');
  read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  if (path_.empty()) fail("the output path is empty");
  refuse_folder(path_);
  std::error_code error;
  // A rename would put a regular file in the place of a device or pipe.
  if (fs::is_other(path_, error)) fail("'{}' is not a regular file", path_.string());
  if (is_read_only(path_)) fail("'{}' is read-only", path_.string());
  path_ = link_target(path_);
  if (path_.has_parent_path()) {
    fs::create_directories(path_.parent_path(), error);
    if (error) fail_system("cannot write '{}': {}", path_.string(), error.message());
  }
  descriptor_ = open_nameless(path_.parent_path());
  if (descriptor_ < 0) {
    take_temporary_name([this](const char* name) {
      descriptor_ = ::open(name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      return descriptor_ >= 0;
    });
  }
  // A private file stays private when it is replaced.
  struct stat replaced = {};
  if (::stat(path_.c_str(), &replaced) == 0) ::fchmod(descriptor_, replaced.st_mode & 0777U);
}

OutputFile::~OutputFile() {
  ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno();
    bytes = bytes.subspan(count);
  }
}

void OutputFile::commit() {
  if (::fsync(descriptor_) != 0) fail_with_errno();
  if (temporary_.empty()) {  // A link cannot replace a file, but a rename can.
    take_temporary_name([own = fmt::format("{}/{}", kOpenFiles, descriptor_)](const char* name) {
      return ::linkat(AT_FDCWD, own.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0;
    });
  }
  if (::rename(temporary_.c_str(), path_.c_str()) != 0) fail_with_errno();
  temporary_.clear();
}

void OutputFile::take_temporary_name(const std::function<bool(const char*)>& create) {
  static std::atomic<int> serial = 0;
  while (temporary_.empty()) {
    const std::string name = fmt::format("{}.{}-{}.tmp", path_.string(), ::getpid(), serial++);
    if (create(name.c_str())) {
      temporary_ = name;
    } else if (errno != EEXIST) {
      fail_with_errno();
    }
  }
}

void OutputFile::fail_with_errno() const {
  fail_system("cannot write '{}': {}", path_.string(), errno_text());
}

ScratchFile::ScratchFile(const fs::path& output) : out_(output) {
  if (!out_.temporary_.empty()) ::unlink(std::exchange(out_.temporary_, {}).c_str());
}

void ScratchFile::read(int64_t offset, std::span<std::byte> out) const {
  read_at(out_.descriptor_, out_.path_, offset, out);
}

int64_t ScratchFile::append(std::span<const std::byte> bytes) {
  out_.write(bytes);
  return std::exchange(size_, size_ + std::ssize(bytes));
}

bool is_read_only(const fs::path& path) {
  std::error_code absent;
  const fs::file_status status = fs::status(path, absent);
  return fs::is_regular_file(status) &&
         (status.permissions() & fs::perms::owner_write) == fs::perms::none;
}

bool is_same_place(const fs::path& one, const fs::path& other) {
  const auto resolved = [](const fs::path& path) {
    std::error_code absent;
    return fs::weakly_canonical(fs::absolute(path, absent), absent) / "";
  };
  return resolved(one) == resolved(other);
}

void refuse_to_replace(const fs::path& input, const fs::path& output) {
  if (!input.empty() && is_same_place(input, output)) {
    fail("'{}' is an input, and the output would replace it; choose another", output.string());
  }
}

void write_whole_file(const fs::path& path, std::string_view bytes) {
  OutputFile out(path);
  out.write(std::as_bytes(std::span(bytes)));
  out.commit();
}

std::string read_file(const fs::path& path, int64_t max_bytes) {
  refuse_folder(path);
  std::ifstream in(path, std::ios::binary);
  if (!in) fail("cannot open '{}': {}", path.string(), errno_text());
  std::string bytes;
  std::array<char, 1 << 16> piece{};
  while (in && std::ssize(bytes) < max_bytes) {
    in.read(piece.data(), std::min(std::ssize(piece), max_bytes - std::ssize(bytes)));
    bytes.append(piece.data(), in.gcount());
  }
  if (in.bad()) fail_system("cannot read '{}': {}", path.string(), errno_text());
  return bytes;
}

}  // namespace torchsmash
