// Between a module and the contents of a file.
#pragma once

#include <torch/nn/module.h>

#include "torchsmash/io/model_file.h"

namespace torchsmash {

ModelContents contents_of(const torch::nn::Module& module, const Attachments& attachments);

/// All or nothing.
void load_into(torch::nn::Module& module, const ModelFile& file);

}  // namespace torchsmash
