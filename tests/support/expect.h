#pragma once

#include <gtest/gtest.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "torchsmash/base/error.h"

namespace torchsmash::testing {

/// The message of the `Error` that `body` throws. The test fails unless there is one, of one line.
template <typename F>
std::string error_of(F&& body) {
  try {
    static_cast<void>(std::forward<F>(body)());
  } catch (const Error& error) {
    std::string message = error.what();
    if (message.find('\n') != std::string::npos) {
      ADD_FAILURE() << "the message has more than one line: " << message;
    }
    return message;
  }
  ADD_FAILURE() << "no torchsmash::Error was thrown";
  return {};
}

/// A new, empty folder that goes away with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = (std::filesystem::temp_directory_path() / "torchsmash-XXXXXX").string();
    if (::mkdtemp(name.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), name);
    }
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Creates missing parent folders.
inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
  std::ofstream out(path, std::ios::binary);
  out << bytes << std::flush;
  if (!out) ADD_FAILURE() << "cannot write " << path;
}

}  // namespace torchsmash::testing
