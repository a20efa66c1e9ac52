// Models that only Python can build. The Python package's command names an interpreter, which
// exports them to programs for this process.
#pragma once

#include <filesystem>

#include "torchsmash/cli/commands.h"

namespace torchsmash::cli {

/// Whether `source` is an id or a folder, as opposed to a file.
bool is_published(const std::string& source);

/// Whether it is a model whose architecture `hub` does not implement.
bool needs_python(const std::string& source, const Common& common);

/// Keeps its files in a temporary folder while it lives.
class Exporter {
 public:
  Exporter() = default;
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter();

  /// Adds the model's program to `common.exported`. If only Python can read `data` for that model,
  /// it then names a file of tensors instead, with at most `default_max` samples.
  void add(const std::string& source, DataArguments& data, std::optional<int64_t> default_max,
           Common& common);

 private:
  std::filesystem::path folder_;
};

}  // namespace torchsmash::cli
