#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/distributed/processes.h"

namespace torchsmash {

/// Collective operations across processes. All ranks must make the same calls in the same order,
/// and a call throws if any process has exited. A single process gets its arguments back.
class Collectives {
 public:
  Collectives() = default;
  explicit Collectives(Processes processes) : processes_(std::move(processes)) {}

  bool is_alone() const { return processes_.size() == 1; }
  bool is_first() const { return processes_.rank() == 0; }

  /// The shard of batches that one process handles. Shards are contiguous, and in rank order.
  struct Share {
    int64_t first = 0;
    int64_t count = 0;
  };
  Share share_of(int64_t batches) const;
  /// Visits this process's shard in lockstep with the others, so that a lost process is noticed
  /// within one batch.
  void for_own_batches(int64_t batches, const std::function<void(int64_t)>& visit,
                       std::string_view stage, const ProgressCallback& progress) const;

  /// Elementwise all-reduce. These may overwrite their argument, and may return it on another
  /// device.
  at::Tensor sum(const at::Tensor& own) const { return reduce(own, Reduction::kSum); }
  at::Tensor max(const at::Tensor& own) const { return reduce(own, Reduction::kMax); }
  int64_t sum(int64_t own) const { return reduce(own, Reduction::kSum); }
  int64_t max(int64_t own) const { return reduce(own, Reduction::kMax); }
  int64_t min(int64_t own) const { return -max(-own); }
  bool any(bool own) const { return max(own ? 1 : 0) == 1; }
  void meet() const { any(false); }

  /// Returns the value of the process with rank `root`.
  std::string broadcast(std::string own, int root = 0) const;
  /// All-gather: returns the values of all processes, indexed by rank.
  std::vector<std::string> gather(const std::string& own) const;
  std::vector<std::vector<at::Tensor>> gather(const std::vector<at::Tensor>& own) const;

  /// Throws unless all processes have the same fingerprint of `what`.
  void check_same(const std::string& fingerprint, std::string_view what) const;

 private:
  enum class Reduction { kSum, kMax };

  at::Tensor reduce(const at::Tensor& own, Reduction reduction) const;
  int64_t reduce(int64_t own, Reduction reduction) const;

  Processes processes_;
};

}  // namespace torchsmash
