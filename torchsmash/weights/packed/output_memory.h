// Memory for the results of layers on the CPU. glibc gives large blocks back to the system as soon
// as a few are free, and the next layer then pays for new pages: a tenth of a vision transformer's
// time.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

namespace torchsmash {

/// Returns an uninitialized tensor, from the thread's `Workspace` if it has one. Otherwise up to
/// 8 MiB of freed results are kept for the next ones of the same size.
at::Tensor empty_output(at::IntArrayRef sizes, at::ScalarType type = at::kFloat);

/// Frees the blocks that are kept outside any workspace.
void release_spare_outputs();

/// The memory for one graph's intermediate results. Each takes the smallest free block that fits,
/// so the first call with a shape settles the blocks, and later ones allocate nothing. Blocks that
/// are too large for the latest calls are freed. Any number of threads may share a workspace.
class Workspace {
 public:
  Workspace();

  /// Makes `empty_output` use the workspace in this thread, for one call of the graph.
  class Call {
   public:
    explicit Call(const Workspace& workspace);

    /// Makes it use none, for tensors that outlive the call.
    explicit Call(std::nullopt_t none);

    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

   private:
    const Workspace* outer_;
  };

  /// Moves a tensor that outlives the call out of a block that is larger than it.
  static void detach(const at::Tensor& tensor);

  c10::DataPtr take(size_t bytes) const;

  /// The size of the blocks that no tensor is using.
  size_t spare_bytes() const;

 private:
  struct Blocks;
  struct Lease;

  std::shared_ptr<Blocks> blocks_;
};

}  // namespace torchsmash
