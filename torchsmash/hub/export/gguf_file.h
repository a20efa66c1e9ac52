// The GGUF container, version 3: typed metadata, the tensors' descriptions, and then their bytes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "torchsmash/base/progress.h"

namespace torchsmash::hub {

struct GgmlType {
  const char* name;
  uint32_t id;
  uint32_t file_type;  ///< The `general.file_type` of a model that mostly has this type.
  int64_t block;       ///< The number of elements in a block.
  int64_t block_bytes;
};

struct GgufFile {
  using Value = std::variant<uint32_t, float, bool, std::string, std::vector<int32_t>,
                             std::vector<float>, std::vector<std::string>>;

  struct Tensor {
    std::string name;
    std::vector<int64_t> shape;  ///< The outermost axis is first, as in PyTorch.
    GgmlType type;
    std::function<at::Tensor()> read;  ///< Returns the bytes, in any dtype and shape.

    int64_t bytes() const { return c10::multiply_integers(shape) / type.block * type.block_bytes; }
  };

  void add(std::string key, Value value) {
    metadata.emplace_back(std::move(key), std::move(value));
  }
  void add_size(std::string key, int64_t size) { add(std::move(key), static_cast<uint32_t>(size)); }

  void write(const std::filesystem::path& path, const ProgressCallback& progress) const;

  std::vector<std::pair<std::string, Value>> metadata;
  std::vector<Tensor> tensors;
};

}  // namespace torchsmash::hub
