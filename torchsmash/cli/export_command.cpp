#include <algorithm>
#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/export/export.h"

namespace torchsmash::cli {
namespace {

namespace fs = std::filesystem;
using hub::ExportFormat;

/// A language model is exported as a folder, unless the output is an existing file or has a
/// checkpoint's extension.
bool wants_folder(const ExportArguments& arguments) {
  constexpr std::array kExtensions = {".safetensors", ".st", ".bin", ".pt", ".pth"};
  const std::string extension = normalized(fs::path(arguments.output).extension().string());
  return !hub::is_file(arguments.output) && std::ranges::count(kExtensions, extension) == 0 &&
         is_language_model_file(arguments.model);
}

CheckpointResult export_as_asked(const ExportArguments& arguments, const Common& common) {
  std::string to = normalized(arguments.to);
  std::ranges::replace(to, '_', '-');
  if (to == "float" && !wants_folder(arguments))
    return export_float(arguments.model, arguments.output, common.progress);
  if (to != "float" && to != "gguf" && to != "compressed-tensors")
    fail_unknown("export target", arguments.to, {"float", "gguf", "compressed-tensors"});
  const ExportFormat format = to == "float"  ? ExportFormat::kFloat
                              : to == "gguf" ? ExportFormat::kGguf
                                             : ExportFormat::kCompressedTensors;
  return hub::export_language_model(arguments.model, arguments.output, format, common.progress);
}

}  // namespace

void run_export(const ExportArguments& arguments, const Common& common) {
  refuse_to_replace(arguments.model, arguments.output);
  refuse_other_file(arguments.output, Written::kExport, common.force);
  const CheckpointResult result = export_as_asked(arguments, common);
  warn(result.report.warnings);
  if (common.json) {
    print({{"model", arguments.model},
           {"output", arguments.output},
           {"sparsity", result.sparsity},
           {"format", result.format.empty() ? nlohmann::json() : nlohmann::json(result.format)},
           {"tensors", result.tensors},
           {"file_bytes", result.file_bytes},
           {"warnings", result.report.warnings}});
  } else {
    std::cout << fmt::format("Wrote {}: {} tensors in {}\n", arguments.output, result.tensors,
                             format_bytes(result.file_bytes));
  }
}

}  // namespace torchsmash::cli
