#pragma once

#include <string>
#include <vector>

#include "torchsmash/base/attachments.h"
#include "torchsmash/torchscript/torchscript.h"

namespace torchsmash {

/// The extra file that holds a model's attachments.
inline constexpr const char* kAttachmentsFile = "torchsmash.json";

/// The extra file that marks the result of `export_float`.
inline constexpr const char* kExportMark = "torchsmash-export";

Attachments attachments_in(const torch::jit::ExtraFilesMap& extra_files);

struct ScriptFile {
  torch::jit::Module module;
  torch::jit::ExtraFilesMap extra_files;
  std::vector<std::string> warnings;  ///< These name what a file saved from `module` would change.
};

ScriptFile read_torchscript(const std::filesystem::path& path, c10::Device device = c10::kCPU);

/// The size of the file that `save_torchscript` would write.
int64_t torchscript_bytes(const torch::jit::Module& module,
                          const torch::jit::ExtraFilesMap& extra_files,
                          Flavor flavor = Flavor::kPortable);

}  // namespace torchsmash
