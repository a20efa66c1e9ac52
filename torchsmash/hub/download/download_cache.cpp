#include "torchsmash/hub/download/download_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>
#include <thread>
#include <utility>

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <array>
#include <vector>
#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/hub/download/model_id.h"
#include "torchsmash/hub/download/repository.h"

namespace torchsmash::hub {
namespace fs = std::filesystem;
namespace {

std::string folder_name(std::string repository) {
  const size_t slash = repository.find('/');
  if (slash != std::string::npos) repository.replace(slash, 1, "--");
  return "models--" + repository;
}

void create_parent(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) fail_system("cannot create '{}': {}", path.parent_path().string(), error.message());
}

void write_if_possible(const fs::path& path, std::string_view text) {
  try {
    write_whole_file(path, text);
  } catch (const Error&) {
    return;  // A cache that several users share is often read-only.
  }
}

}  // namespace

DownloadCache::DownloadCache(const fs::path& root, const std::string& repository)
    : folder_(root / folder_name(repository)) {}

std::optional<std::string> DownloadCache::commit_of(const std::string& revision) const {
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  if (!is_commit(commit)) return std::nullopt;
  return commit;
}

std::optional<fs::path> DownloadCache::find(const std::string& commit,
                                            const std::string& name) const {
  fs::path path = snapshot(commit) / name;
  if (!is_file(path)) return std::nullopt;
  return path;
}

bool DownloadCache::is_missing(const std::string& commit, const std::string& name) const {
  return is_file(folder_ / ".no_exist" / commit / name);
}

void DownloadCache::note_commit(const std::string& revision, const std::string& commit) const {
  if (revision == commit || commit_of(revision) == commit) return;
  write_if_possible(folder_ / "refs" / revision, commit);
}

void DownloadCache::note_missing(const std::string& commit, const std::string& name) const {
  if (!is_missing(commit, name)) write_if_possible(folder_ / ".no_exist" / commit / name, "");
}

fs::path DownloadCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path DownloadCache::lock(const std::string& etag) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (etag + ".lock");
}

fs::path DownloadCache::link(const std::string& commit, const std::string& name,
                             const std::string& etag) const {
  if (const auto linked = find(commit, name)) return *linked;
  fs::path path = snapshot(commit) / name;
  create_parent(path);
  std::error_code error;
  fs::remove(path, error);  // A link whose blob has been deleted.
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), path, error);
  if (error) fs::rename(blob(etag), path, error);  // Some file systems have no links.
  if (error) fail_system("cannot create '{}': {}", path.string(), error.message());
  return path;
}

bool has_hash(const fs::path& path, const std::string& etag) {
  if (etag.size() != size_t{2} * SHA256_DIGEST_LENGTH ||
      etag.find_first_not_of("0123456789abcdef") != std::string::npos)
    return true;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (hash == nullptr || EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr) != 1)
    fail_system("OpenSSL cannot compute SHA-256");
  std::ifstream file(path, std::ios::binary);
  std::vector<char> buffer(1U << 20U);
  while (file.read(buffer.data(), std::ssize(buffer)).gcount() > 0)
    EVP_DigestUpdate(hash.get(), buffer.data(), file.gcount());
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest = {};
  EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, "")) == etag;
}

AppendFile::AppendFile(fs::path path) : path_(std::move(path)) {
  create_parent(path_);
  descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_to("write");
  struct stat status = {};
  if (::fstat(descriptor_, &status) == 0) size_ = status.st_size;
}

AppendFile::~AppendFile() { ::close(descriptor_); }

void AppendFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write");
    size_ += count;
    bytes.remove_prefix(count);
  }
}

void AppendFile::clear() {
  if (::ftruncate(descriptor_, 0) != 0) fail_to("write");
  size_ = 0;
}

void AppendFile::move_to(const fs::path& destination) {
  if (::fsync(descriptor_) != 0) fail_to("write");
  if (::rename(path_.c_str(), destination.c_str()) != 0) fail_to("rename");
  path_ = destination;
}

void AppendFile::lock(std::string_view stage, const ProgressCallback& progress) {
  while (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) fail_to("lock");
    if (progress) progress({stage, 0, 0});
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

void AppendFile::fail_to(std::string_view action) const {
  const std::string reason = std::generic_category().message(errno);
  fail_system("cannot {} '{}': {}", action, path_.string(), reason);
}

}  // namespace torchsmash::hub
