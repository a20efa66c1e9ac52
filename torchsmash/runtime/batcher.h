#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <atomic>
#include "torchsmash/base/attachments.h"

namespace torchsmash {

struct BatcherOptions {
  int64_t max_batch = 16;  ///< Samples. A larger call runs alone.
  double max_wait = 2;     ///< Milliseconds for which a call waits for others.

  /// Also merges calls whose inputs differ along their second axis, by filling them up with zeros.
  /// The model must ignore those, as one does that takes an attention mask.
  bool pad = false;

  /// Those that `batcher` stored with a model, if it did.
  static std::optional<BatcherOptions> saved_in(const Attachments& attachments);
};

/// Merges the calls of many threads into batches, which run on a thread of its own, without
/// gradients. Samples run along the first axis of all inputs and outputs, and must be independent.
class Batcher {
 public:
  /// Returns a tensor, or tuples, lists and dicts of them.
  using Function = std::function<c10::IValue(std::vector<at::Tensor>)>;

  explicit Batcher(Function function, const BatcherOptions& options = {});
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  /// What the function would return or throw for these inputs alone. A batch that fails is run
  /// again in halves, so that an error reaches only the calls that cause it.
  c10::IValue forward(std::vector<at::Tensor> inputs) const;

  struct Counts {
    int64_t calls = 0;
    int64_t runs = 0;     ///< Of the function.
    int64_t retries = 0;  ///< Batches that failed, or whose outputs could not be shared out.
  };
  Counts counts() const;

 private:
  class Worker;

  /// That of this process, which a forked one starts for itself.
  Worker& worker() const;

  mutable std::atomic<Worker*> worker_;
};

}  // namespace torchsmash
