// Saves a module to a file, and loads one from it.
#pragma once

#include <torch/nn/module.h>

#include "torchsmash/io/model_file.h"

namespace torchsmash {

/// The size of the file that `write_module_file` makes.
int64_t module_file_bytes(const torch::nn::Module& module, const Attachments& attachments);

/// Writes the file, with the stored values of only one packed weight in memory at a time.
void write_module_file(const torch::nn::Module& module, const Attachments& attachments,
                       const std::filesystem::path& path);

/// Loads the file into `module`, which is unchanged on any error.
void load_into(torch::nn::Module& module, const ModelFile& file);

}  // namespace torchsmash
