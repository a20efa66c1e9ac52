#pragma once

#include <filesystem>

#include "torchsmash/base/progress.h"
#include "torchsmash/smash/checkpoint.h"

namespace torchsmash::hub {

enum class ExportFormat {
  kFloat,              ///< A folder for transformers, with dequantized float32 weights.
  kCompressedTensors,  ///< A folder for transformers and vLLM, with quantized weights.
  kGguf,               ///< A file for llama.cpp, with quantized weights.
};

/// Converts a language model that `SmashedModel::save` wrote into another program's format. It
/// refuses a weight that the format cannot hold before it writes anything. An output folder must be
/// new, empty or an earlier export. The report's warnings say which weights got larger.
CheckpointResult export_language_model(const std::filesystem::path& input,
                                       const std::filesystem::path& output, ExportFormat format,
                                       const ProgressCallback& progress = {});

}  // namespace torchsmash::hub
