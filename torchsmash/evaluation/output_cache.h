#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "torchsmash/base/files.h"

namespace torchsmash {

/// Copies of tensors: in memory up to a limit, and past it in a file that has no name.
class OutputCache {
 public:
  /// An empty `folder` stands for the system's temporary one.
  OutputCache(int64_t memory_limit, std::filesystem::path folder)
      : memory_left_(memory_limit), folder_(std::move(folder)) {}

  /// Returns the number under which `get` finds it.
  size_t add(const at::Tensor& tensor);
  at::Tensor get(size_t number) const;

  /// Throws at once if `times` as much as it holds now would not fit.
  void check_room(int64_t times) const;

  int64_t disk_bytes() const { return disk_bytes_; }

 private:
  struct Item {
    at::Tensor values;  ///< Undefined if they are in the file.
    std::vector<int64_t> shape;
    at::TensorOptions options;
    int64_t offset = 0;
  };

  std::filesystem::path folder() const;

  int64_t memory_left_;
  std::filesystem::path folder_;
  int64_t bytes_ = 0;
  int64_t disk_bytes_ = 0;
  std::vector<Item> items_;
  std::unique_ptr<ScratchFile> file_;
};

}  // namespace torchsmash
