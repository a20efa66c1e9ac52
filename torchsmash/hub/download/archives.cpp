#include "torchsmash/hub/download/archives.h"

#include <archive.h>
#include <archive_entry.h>

#include <array>
#include <memory>

#include "torchsmash/base/fail.h"

namespace torchsmash::hub {

std::map<std::string, std::string> read_archive(const std::filesystem::path& path) {
  constexpr size_t kMaxFiles = 4096;
  const std::unique_ptr<archive, int (*)(archive*)> reader(archive_read_new(), archive_read_free);
  const auto refuse = [&] {
    const char* cause = archive_error_string(reader.get());
    fail("'{}' is damaged: {}", path.string(), cause == nullptr ? "it cannot be unpacked" : cause);
  };
  const bool is_one_file = path.extension() == ".gz" && path.stem().extension() != ".tar";
  archive_read_support_filter_gzip(reader.get());
  if (is_one_file) {
    archive_read_support_format_raw(reader.get());
  } else {
    archive_read_support_format_tar(reader.get());
    archive_read_support_format_zip(reader.get());
  }
  std::array<char, 1U << 16U> buffer = {};
  if (archive_read_open_filename(reader.get(), path.c_str(), buffer.size()) != ARCHIVE_OK) refuse();
  std::map<std::string, std::string> files;
  int64_t total = 0;
  size_t entries = 0;
  archive_entry* entry = nullptr;
  for (int code = 0; (code = archive_read_next_header(reader.get(), &entry)) != ARCHIVE_EOF;) {
    if (code != ARCHIVE_OK || archive_entry_pathname(entry) == nullptr) refuse();
    if (++entries > kMaxFiles)
      fail("'{}' holds more than {} files, so it is not the dataset", path.string(), kMaxFiles);
    std::string& bytes =
        files[is_one_file ? path.stem()
                          : std::filesystem::path(archive_entry_pathname(entry)).filename()];
    while (const la_ssize_t count = archive_read_data(reader.get(), buffer.data(), buffer.size())) {
      if (count < 0) refuse();
      total += count;
      if (total > kLargestDataset)
        fail("'{}' holds more than 1 GiB, so it is not the dataset", path.string());
      bytes.append(buffer.data(), count);
    }
  }
  return files;
}

}  // namespace torchsmash::hub
