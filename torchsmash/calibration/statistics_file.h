#pragma once

#include <filesystem>
#include <vector>

#include "torchsmash/model/layers.h"

namespace torchsmash {

/// Reads a file from `collect` or from MNN: float32 values for each layer, undefined for one that
/// the file lacks. Throws for a key that names no layer.
std::vector<at::Tensor> read_statistics(const std::filesystem::path& path,
                                        const std::vector<Layer>& layers);

}  // namespace torchsmash
