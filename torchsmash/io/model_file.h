// Our file format on top of safetensors. docs/file-format.md describes it.
#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <string>
#include <vector>

#include "torchsmash/attachments.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/weights/compressed_weight.h"

namespace torchsmash {

inline constexpr int kFormatVersion = 1;

struct ModelContents {
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, CompressedWeight> weights;
  std::map<std::string, std::string> aliases;  ///< Further names of tied tensors and weights.
  Attachments attachments;
};

Safetensors to_safetensors(const ModelContents& contents);

/// One of our files, or a plain checkpoint, which is read as one with nothing compressed.
class ModelFile {
 public:
  explicit ModelFile(SafetensorsReader reader);

  const std::string& name() const { return reader_.name(); }
  int64_t size() const { return reader_.size(); }

  /// False for a plain checkpoint.
  bool is_ours() const;

  /// Each tensor and compressed weight once, with its shape.
  const std::map<std::string, std::vector<int64_t>>& shapes() const { return shapes_; }
  const std::map<std::string, std::string>& aliases() const { return aliases_; }
  Attachments attachments() const;

  bool is_compressed(const std::string& name) const { return weights_.contains(name); }
  at::ScalarType tensor_type(const std::string& name) const;
  at::Tensor read_tensor(const std::string& name) const { return reader_.read(name); }
  CompressedWeight read_weight(const std::string& name) const;

 private:
  struct StoredWeight {
    CompressedWeight weight;  ///< Without its tensors.
    std::vector<std::string> parts;
  };

  void parse_manifest(const nlohmann::json& manifest);
  void add_weight(const std::string& name, const nlohmann::json& entry);

  SafetensorsReader reader_;
  std::map<std::string, std::vector<int64_t>> shapes_;
  std::map<std::string, StoredWeight> weights_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace torchsmash
