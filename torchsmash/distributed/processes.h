#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <memory>

namespace c10d {
class Backend;
}  // namespace c10d

namespace torchsmash {

/// The processes, on one machine or several, among which data is split. Each must make the same
/// calls, with the same model and the whole data, and each gets the whole result.
class Processes {
 public:
  /// This one alone.
  Processes() = default;
  /// A group of your own, which exchanges tensors that are on `device`.
  explicit Processes(const c10::intrusive_ptr<c10d::Backend>& backend,
                     c10::Device device = c10::kCPU);
  /// Waits for those that `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe, as
  /// torchrun sets them; without `WORLD_SIZE` there is only this one. Call it once. They talk
  /// through Gloo, or for a CUDA `device` through NCCL if torchsmash was built with that.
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
