#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/io/model_file.h"

namespace torchsmash::hub {

/// A language model in our file, on its way to another format.
class SavedModel {
 public:
  /// `target` names that format in errors.
  SavedModel(const std::filesystem::path& path, std::string target);

  const std::filesystem::path& path() const { return path_; }
  const ModelFile& file() const { return file_; }
  const Attachments& attachments() const { return attachments_; }

  /// Its `config.json`, with the width that `structured` left the MLPs.
  const nlohmann::json& config() const { return config_; }
  const Architecture& architecture() const { return *architecture_; }

  /// llama.cpp's name for a tensor. Throws if it has none.
  std::string gguf_name(const std::string& name) const;

  bool is_embedding(const std::string& name) const;

  /// Whether the tensor is a matrix that is stored [inputs, outputs], as in GPT-2.
  bool is_transposed(const std::string& name) const;

  /// Refuses parts beside values, scales and a pattern, which no other format has, and warns
  /// that a pattern saves nothing. Refuses a codec that is not among the exporter's `codecs`.
  CompressedWeight plain_weight(const std::string& name,
                                std::initializer_list<std::string_view> codecs);

  [[noreturn]] void refuse(const std::string& name, std::string_view why) const;

  /// `what` follows the weight's name. Equal ones are joined.
  void warn(const std::string& name, const std::string& what) { warned_[what].push_back(name); }
  std::vector<std::string> warnings() const;

 private:
  void set_mlp_width();

  std::filesystem::path path_;
  std::string target_;
  ModelFile file_;
  Attachments attachments_;
  nlohmann::json config_;
  const Architecture* architecture_;
  std::map<std::string, std::vector<std::string>> warned_;
};

void write_gguf(SavedModel& model, const std::filesystem::path& path,
                const ProgressCallback& progress);

/// Writes the safetensors file, and returns the `quantization_config`.
nlohmann::json write_compressed_tensors(SavedModel& model, const std::filesystem::path& path,
                                        const ProgressCallback& progress);

}  // namespace torchsmash::hub
