#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/distributed/processes.h"

namespace torchsmash {

/// What processes do together. All must make the same calls in the same order, and each call
/// throws if one of them is gone. A process that is alone gets its arguments back.
class Collectives {
 public:
  Collectives() = default;
  explicit Collectives(Processes processes) : processes_(std::move(processes)) {}

  bool is_alone() const { return processes_.size() == 1; }
  bool is_first() const { return processes_.rank() == 0; }

  /// The batches of one process. Shares follow each other in the order of the ranks.
  struct Share {
    int64_t first = 0;
    int64_t count = 0;
  };
  Share share_of(int64_t batches) const;
  /// Visits this one's share, in step with the others, so that a loss is noticed within a batch.
  void for_own_batches(int64_t batches, const std::function<void(int64_t)>& visit,
                       std::string_view stage, const ProgressCallback& progress) const;

  /// By element. These may overwrite their argument, and return it on another device.
  at::Tensor sum(const at::Tensor& own) const { return reduce(own, Reduction::kSum); }
  at::Tensor max(const at::Tensor& own) const { return reduce(own, Reduction::kMax); }
  int64_t sum(int64_t own) const { return reduce(own, Reduction::kSum); }
  int64_t max(int64_t own) const { return reduce(own, Reduction::kMax); }
  int64_t min(int64_t own) const { return -max(-own); }
  bool any(bool own) const { return max(own ? 1 : 0) == 1; }
  void meet() const { any(false); }

  /// That of the process with the rank `root`.
  std::string broadcast(std::string own, int root = 0) const;
  /// Those of all, by rank.
  std::vector<std::string> gather(const std::string& own) const;
  std::vector<std::vector<at::Tensor>> gather(const std::vector<at::Tensor>& own) const;

  /// Throws unless all have the same fingerprint of `what`.
  void check_same(const std::string& fingerprint, std::string_view what) const;

 private:
  enum class Reduction { kSum, kMax };

  at::Tensor reduce(const at::Tensor& own, Reduction reduction) const;
  int64_t reduce(int64_t own, Reduction reduction) const;

  Processes processes_;
};

}  // namespace torchsmash
