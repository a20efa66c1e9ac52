#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>

#include "torchsmash/torchscript/flavor.h"

namespace torchsmash {

/// Opens any TorchScript file, with its compressed weights packed, whatever its flavor. Such a file
/// contains code, so open only files that you trust. On a GPU, wherever a trace or other code names
/// the CPU, it then names `device`.
torch::jit::Module load_torchscript(const std::filesystem::path& path,
                                    c10::Device device = c10::kCPU);

/// Opens the file on the CPU, and also returns all of the archive's extra files.
torch::jit::Module load_torchscript(const std::filesystem::path& path,
                                    torch::jit::ExtraFilesMap& extra_files);

/// Use this instead of `Module::save`, which cannot write packed weights and would ignore masks. An
/// existing file is replaced only on success.
void save_torchscript(const torch::jit::Module& module, const std::filesystem::path& path,
                      Flavor flavor = Flavor::kPortable,
                      const torch::jit::ExtraFilesMap& extra_files = {});

}  // namespace torchsmash
