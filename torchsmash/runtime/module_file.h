// What serialization.cpp offers to the library alone.
#pragma once

#include <torch/nn/module.h>

#include "torchsmash/io/model_file.h"

namespace torchsmash {

/// The size of the file that `save` makes.
int64_t module_file_bytes(const torch::nn::Module& module, const Attachments& attachments);

/// Loads the file into `module`, which is unchanged on any error.
void load_into(torch::nn::Module& module, const ModelFile& file);

}  // namespace torchsmash
