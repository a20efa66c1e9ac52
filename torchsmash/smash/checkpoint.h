// Compresses and exports safetensors files and state dicts without a model, a few rows at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "torchsmash/base/progress.h"
#include "torchsmash/config/config.h"
#include "torchsmash/config/report.h"

namespace torchsmash {

/// The file that was written.
struct CheckpointResult {
  std::filesystem::path path;
  double sparsity = 0;  ///< As `SmashReport::sparsity`.
  std::string format;   ///< As `SmashReport::format`.
  int64_t tensors = 0;
  int64_t file_bytes = 0;
  SmashReport report;  ///< The report on the compressed model.
};

/// Is like `smash` followed by `save`, for the tensors in `input`. It treats every float tensor
/// with two or more axes that is not named as a bias as [outputs, inputs, ...], and copies the
/// others.
CheckpointResult smash_checkpoint(const std::filesystem::path& input,
                                  const std::filesystem::path& output,
                                  const SmashConfig& config = {},
                                  const ProgressCallback& progress = {});

/// Returns the report that `smash_checkpoint` would give, without writing anything.
SmashReport preview_checkpoint(const std::filesystem::path& input, const SmashConfig& config = {},
                               const ProgressCallback& progress = {});

/// Writes a saved model as a plain checkpoint of its values in float32, for any program to read.
/// The metadata `sparsity` and `quantization` say what was done to it. TorchScript stays
/// TorchScript, with ordinary weights.
CheckpointResult export_float(const std::filesystem::path& input,
                              const std::filesystem::path& output,
                              const ProgressCallback& progress = {});

}  // namespace torchsmash
