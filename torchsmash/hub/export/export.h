#pragma once

#include <filesystem>

#include "torchsmash/base/progress.h"
#include "torchsmash/smash/checkpoint.h"

namespace torchsmash::hub {

enum class ExportFormat {
  kFloat,              ///< A folder for transformers, with the values in float32.
  kCompressedTensors,  ///< A folder for transformers and vLLM, with the codes.
  kGguf,               ///< A file for llama.cpp, with the codes.
};

/// Writes a language model that `SmashedModel::save` stored for another program. It refuses a
/// weight that the format cannot hold before it writes anything. A folder must be new, empty or an
/// earlier export. The report's warnings say which weights got larger.
CheckpointResult export_language_model(const std::filesystem::path& input,
                                       const std::filesystem::path& output, ExportFormat format,
                                       const ProgressCallback& progress = {});

}  // namespace torchsmash::hub
