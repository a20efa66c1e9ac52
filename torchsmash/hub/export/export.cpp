#include "torchsmash/hub/export/export.h"

#include <c10/util/ScopeExit.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/export/saved_model.h"
#include "torchsmash/smash/file_weights.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeights = "model.safetensors";

constexpr std::array kTextFiles = {"config.json",
                                   "generation_config.json",
                                   "tokenizer.json",
                                   "tokenizer_config.json",
                                   "special_tokens_map.json",
                                   "chat_template.jinja",
                                   "preprocessor_config.json"};

/// Keeps an original model from being overwritten, or its files from being mixed with the export's.
void check_folder(const fs::path& folder) {
  std::error_code unreadable;
  if (!fs::exists(folder, unreadable)) return;
  if (!fs::is_directory(folder, unreadable))
    fail("'{}' is a file, and this export writes a folder", folder.string());
  const bool is_export = is_file(folder / kWeights) &&
                         SafetensorsReader(folder / kWeights).metadata().contains("quantization");
  for (const fs::path& file : fs::directory_iterator(folder, unreadable)) {
    if (!is_export || (file.filename() != kWeights && file.filename() != kChatTemplatesFolder &&
                       std::ranges::count(kTextFiles, file.filename().string()) == 0))
      fail("'{}' holds other files than an earlier export; name a new folder", folder.string());
  }
}

void check_gguf_path(const fs::path& path) {
  if (!is_file(path)) return;
  if (const std::string start = InputFile(path).start(4); !start.empty() && start != "GGUF")
    fail("'{}' is no GGUF file, and would be replaced; name a new file", path.string());
}

void write_folder(SavedModel& model, const fs::path& folder, ExportFormat format,
                  const ProgressCallback& progress) {
  check_folder(folder);
  refuse_to_replace(model.path(), folder / kWeights);
  std::error_code ignored;
  const bool is_new = !fs::exists(folder, ignored);
  // A refused export leaves the new folder empty, and `remove` deletes only an empty one.
  const auto clean_up = c10::make_scope_exit([&] {
    if (is_new) fs::remove(folder, ignored);
  });
  nlohmann::json config = model.config();
  if (format == ExportFormat::kFloat) {
    export_float(model.path(), folder / kWeights, progress);
    config.erase("torch_dtype");
    config["dtype"] = "float32";
  } else {
    config["quantization_config"] = write_compressed_tensors(model, folder / kWeights, progress);
  }
  Attachments files = model.attachments();
  files["config.json"] = config.dump(2) + '\n';
  // Without it, transformers would guess the tokenizer's kind from the model's.
  files.emplace("tokenizer_config.json", R"({"tokenizer_class": "PreTrainedTokenizerFast"})");
  for (const std::string& name : files_in(folder, kChatTemplatesFolder)) {
    if (!chat_template_name(name).empty()) fs::remove(folder / name, ignored);
  }
  for (const auto& [name, text] : files) {
    if (!chat_template_name(name).empty()) write_whole_file(folder / name, text);
  }
  for (const char* name : kTextFiles) {
    if (!files.contains(name)) {
      fs::remove(folder / name, ignored);  // It would be left from an earlier export.
    } else {
      write_whole_file(folder / name, files.at(name));
    }
  }
}

}  // namespace

CheckpointResult export_language_model(const fs::path& input, const fs::path& output,
                                       ExportFormat format, const ProgressCallback& progress) {
  refuse_to_replace(input, output);
  const bool is_gguf = format == ExportFormat::kGguf;
  SavedModel model(input, is_gguf                          ? "GGUF"
                          : format == ExportFormat::kFloat ? "a transformers folder"
                                                           : "compressed-tensors");
  if (format != ExportFormat::kFloat && !model.has_architecture())
    fail("a speech model is exported only with --to float");
  if (is_gguf) check_gguf_path(output);
  is_gguf ? write_gguf(model, output, progress) : write_folder(model, output, format, progress);
  CheckpointResult result = summarize(is_gguf ? output : output / kWeights, inspect(model.file()));
  result.path = output;
  result.report.warnings = model.warnings();
  return result;
}

}  // namespace torchsmash::hub
