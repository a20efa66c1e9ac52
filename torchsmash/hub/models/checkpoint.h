#pragma once

#include <torch/nn/module.h>

#include <string>
#include <vector>

#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/language_model.h"
#include "torchsmash/io/model_file.h"

namespace torchsmash::hub {

/// Loads a new network's weights from a torchsmash file, or from the shards of a transformers
/// checkpoint. Without a `dtype`, it uses the type that the files' floats share, or else float32. A
/// Llama's RMSNorm weights may keep a type of their own.
void load_weights(torch::nn::Module& network, const Architecture& architecture,
                  const std::vector<ModelFile>& files, const LoadOptions& options,
                  const std::string& source);

}  // namespace torchsmash::hub
