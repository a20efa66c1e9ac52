#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "torchsmash/base/files.h"

namespace torchsmash {

/// Stores copies of tensors in memory up to a limit, and spills the rest to an unnamed file.
class OutputCache {
 public:
  /// An empty `folder` selects the system's temporary folder.
  OutputCache(int64_t memory_limit, std::filesystem::path folder)
      : memory_left_(memory_limit), folder_(std::move(folder)) {}

  /// Stores a copy, and returns the index to pass to `get`.
  size_t add(const at::Tensor& tensor);
  at::Tensor get(size_t number) const;

  /// Fails early: throws if `times` the current contents would not fit.
  void check_room(int64_t times) const;

  int64_t disk_bytes() const { return disk_bytes_; }

 private:
  struct Item {
    at::Tensor values;  ///< This is undefined if the values are in the file.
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
