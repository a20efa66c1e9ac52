#pragma once

#include <string>
#include <vector>

#include "torchsmash/base/attachments.h"
#include "torchsmash/torchscript/torchscript.h"

namespace torchsmash {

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

// In a file, an attribute with compressed weights has a method that returns it decoded, and graphs
// call that in place of reading it. docs/file-format.md has the names.

/// Returns a copy of `root` that holds only what can be pickled.
torch::jit::Module with_decoders(const torch::jit::Module& root, Flavor flavor);

/// Undoes `with_decoders` in place, on a module that has just been loaded. Returns whether it had
/// any decoders.
bool remove_decoders(const torch::jit::Module& root);

}  // namespace torchsmash
