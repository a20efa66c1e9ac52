// The zip archives that PyTorch writes, which share extensions but not contents.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "torchsmash/io/safetensors.h"

namespace torchsmash {

/// Whether the file is TorchScript that can be run. The content decides, not the extension.
bool is_torchscript(const std::filesystem::path& path);

/// Returns the record names of a TorchScript archive. For any other file it throws, and says what
/// that is.
std::vector<std::string> torchscript_records(const std::filesystem::path& path);

/// Opens the tensors of a safetensors file, of a state dict from Python's `torch.save`, or of a
/// module from C++'s `torch::save`. For any other file it throws, and says what that is.
/// `if_torchscript` ends the message for TorchScript.
SafetensorsReader open_tensors(
    const std::filesystem::path& path,
    std::string_view if_torchscript = "not a checkpoint; in C++, load_torchscript opens it");

}  // namespace torchsmash
