#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <memory>

namespace c10d {
class Backend;
}  // namespace c10d

namespace torchsmash {

/// A data-parallel process group, on one machine or several. Each process must make the same calls,
/// with the same model and the whole data, and each gets the whole result.
class Processes {
 public:
  /// Creates a group of this process alone.
  Processes() = default;
  /// Wraps an existing c10d backend, which exchanges tensors on `device`.
  explicit Processes(const c10::intrusive_ptr<c10d::Backend>& backend,
                     c10::Device device = c10::kCPU);
  /// Joins the processes that `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe, as
  /// torchrun sets them, and waits for all of them. Without `WORLD_SIZE` the group is this process
  /// alone. Call it once. It uses Gloo, or NCCL for a CUDA `device` if torchsmash was built with
  /// NCCL.
  static Processes from_environment(c10::Device device = c10::kCPU);

  int rank() const { return rank_; }
  int size() const { return size_; }

 private:
  friend class Collectives;

  std::shared_ptr<c10d::Backend> backend_;
  c10::Device device_ = c10::kCPU;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace torchsmash
