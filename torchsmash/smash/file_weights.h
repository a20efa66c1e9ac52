#pragma once

#include <memory>
#include <string>

#include "torchsmash/algorithms/common/weight_rows.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/smash/checkpoint.h"
#include "torchsmash/smash/inspect.h"
#include "torchsmash/torchscript/torch_archive.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Reads the weights of a file one block of rows at a time. It caches the last weight with parts,
/// in packed form.
class FileWeights {
 public:
  explicit FileWeights(const std::filesystem::path& path) : file_(open_tensors(path)) {}

  const ModelFile& file() const { return file_; }

  /// `name` must be a non-empty float tensor with two or more axes. This object must outlive the
  /// result.
  WeightRows rows_of(const std::string& name, Role role = Role::kOther);

  /// `name` must be a weight with parts. The result is valid until another one is read.
  const PackedWeight& packed(const std::string& name);

 private:
  ModelFile file_;
  std::string held_name_;
  std::unique_ptr<PackedWeight> held_;
};

SmashReport inspect(const ModelFile& file);

CheckpointResult summarize(const std::filesystem::path& written, SmashReport report);

}  // namespace torchsmash
