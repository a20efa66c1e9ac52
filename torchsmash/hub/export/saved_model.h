#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/hub/export/gguf_file.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/io/model_file.h"

namespace torchsmash::hub {

/// A language model in a torchsmash file, opened for export to another format.
class SavedModel {
 public:
  /// `target` names the export format in errors.
  SavedModel(const std::filesystem::path& path, std::string target);

  const std::filesystem::path& path() const { return path_; }
  const ModelFile& file() const { return file_; }
  const Attachments& attachments() const { return attachments_; }

  /// Returns `config.json`, with the MLP width that structured pruning left.
  const nlohmann::json& config() const { return config_; }

  /// Whisper has none.
  bool has_architecture() const { return architecture_ != nullptr; }
  const Architecture& architecture() const { return *architecture_; }

  /// Returns llama.cpp's name for a tensor, and throws if it has none.
  std::string gguf_name(const std::string& name) const;

  bool is_embedding(const std::string& name) const;

  /// Returns whether the tensor is a matrix that is stored as [inputs, outputs], as in GPT-2.
  bool is_transposed(const std::string& name) const;

  /// Reads a weight for export. Throws if its codec is not among `codecs`, or if it has parts other
  /// than values, scales and a sparsity mask, which no other format can hold. Warns that a sparsity
  /// mask saves nothing.
  CompressedWeight plain_weight(const std::string& name,
                                std::initializer_list<std::string_view> codecs);

  [[noreturn]] void refuse(const std::string& name, std::string_view why) const;

  /// Records a warning about a weight. Weights with the same `what` share one warning.
  void warn(const std::string& name, const std::string& what) { warned_[what].push_back(name); }
  std::vector<std::string> warnings() const;

 private:
  void set_mlp_width();

  std::filesystem::path path_;
  std::string target_;
  ModelFile file_;
  Attachments attachments_;
  nlohmann::json config_;
  const Architecture* architecture_ = nullptr;
  std::map<std::string, std::vector<std::string>> warned_;
};

/// Adds the tokenizer's GGUF metadata. Throws if llama.cpp would tokenize differently.
void add_tokenizer(const SavedModel& model, GgufFile& file);

void write_gguf(SavedModel& model, const std::filesystem::path& path,
                const ProgressCallback& progress);

/// Writes the safetensors file, and returns the `quantization_config`.
nlohmann::json write_compressed_tensors(SavedModel& model, const std::filesystem::path& path,
                                        const ProgressCallback& progress);

}  // namespace torchsmash::hub
