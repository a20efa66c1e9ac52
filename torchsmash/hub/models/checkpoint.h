#pragma once

#include <torch/nn/module.h>

#include <optional>
#include <string>
#include <vector>

#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/language_model.h"
#include "torchsmash/io/model_file.h"

namespace torchsmash::hub {

/// Fills a newly built network from one of our files, or from the shards of a checkpoint that
/// transformers wrote. Without a `dtype`, it takes the type that the files' floats share, or
/// float32. A Llama's norms may have a type of their own.
void load_weights(torch::nn::Module& network, const Architecture& architecture,
                  const std::vector<ModelFile>& files, const LoadOptions& options,
                  const std::string& source);

}  // namespace torchsmash::hub
