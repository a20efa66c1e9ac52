#pragma once

#include <filesystem>

#include "torchsmash/config/report.h"

namespace torchsmash {

class Model;

/// Describes a saved model, a checkpoint, a `.pt2` or a TorchScript file. Kernels are this
/// machine's.
SmashReport inspect(const std::filesystem::path& path);

/// Describes a model in memory.
SmashReport inspect(const Model& model);

}  // namespace torchsmash
