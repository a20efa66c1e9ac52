// Our file format on top of safetensors. docs/file-format.md describes it.
#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <string>
#include <vector>

#include "torchsmash/base/attachments.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/io/weight_entry.h"

namespace torchsmash {

inline constexpr int kFormatVersion = 1;

using Shapes = std::map<std::string, std::vector<int64_t>>;

struct ModelContents {
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, CompressedWeight> weights;
  std::map<std::string, CompressedWeight> sparse_tensors;  ///< These load as ordinary tensors.
  std::map<std::string, std::string> aliases;  ///< Further names of tied tensors and weights.
  Shapes resized;  ///< The original shapes of tensors whose channels were pruned.
  Attachments attachments;
};

Safetensors to_safetensors(const ModelContents& contents);

/// Reads a torchsmash file, or a plain checkpoint, which counts as a file with nothing compressed.
class ModelFile {
 public:
  explicit ModelFile(SafetensorsReader reader);

  const std::string& name() const { return reader_.name(); }
  int64_t size() const { return reader_.size(); }

  /// False for a plain checkpoint.
  bool is_ours() const;

  /// Lists each tensor and compressed weight once, with its shape.
  const Shapes& shapes() const { return shapes_; }
  const Shapes& resized() const { return resized_; }
  const std::map<std::string, std::string>& aliases() const { return aliases_; }
  Attachments attachments() const;

  /// The metadata that other programs wrote.
  std::map<std::string, std::string> foreign_metadata() const;

  /// Whether it loads as a packed weight.
  bool is_compressed(const std::string& name) const;

  /// Whether it is stored in parts, as a compressed weight and a sparse tensor are.
  bool has_parts(const std::string& name) const { return weights_.contains(name); }

  /// Returns the stored dtype, or f32 for a compressed weight with codes or low-rank factors.
  at::ScalarType tensor_type(const std::string& name) const;

  /// Reads a tensor that is not compressed.
  at::Tensor read_tensor(const std::string& name) const;

  /// The next three require `has_parts(name)`.
  bool has_codes(const std::string& name) const;
  const std::vector<int64_t>& axes(const std::string& name) const {
    return weights_.at(name).weight.axes;
  }
  CompressedWeight read_weight(const std::string& name) const;

  const SafetensorsReader& reader() const { return reader_; }

 private:
  void parse_manifest(const nlohmann::json& manifest);
  void add_weight(const std::string& name, const nlohmann::json& entry);

  SafetensorsReader reader_;
  Shapes shapes_;
  Shapes resized_;
  std::map<std::string, WeightEntry> weights_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace torchsmash
