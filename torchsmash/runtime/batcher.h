#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <atomic>
#include "torchsmash/base/attachments.h"

namespace torchsmash {

struct BatcherOptions {
  int64_t max_batch = 16;  ///< In samples. A larger call runs alone.
  double max_wait = 2;     ///< How long a call waits for others, in milliseconds.

  /// Also batches calls whose inputs differ along their second axis, by padding them with zeros.
  /// The model must ignore the padding, as one that takes an attention mask does.
  bool pad = false;

  /// Returns the options that the `batcher` algorithm saved with a model, if any.
  static std::optional<BatcherOptions> saved_in(const Attachments& attachments);
};

/// Dynamic batching: merges the calls of many threads into batches, which run on a worker thread
/// without gradients. The first axis of all inputs and outputs is the batch axis, and samples must
/// be independent.
class Batcher {
 public:
  /// The function returns a tensor, or tuples, lists and dicts of tensors.
  using Function = std::function<c10::IValue(std::vector<at::Tensor>)>;

  explicit Batcher(Function function, const BatcherOptions& options = {});
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  /// Returns or throws what the function would for these inputs alone. A batch that fails is
  /// retried in halves, so that an error reaches only the calls that cause it.
  c10::IValue forward(std::vector<at::Tensor> inputs) const;

  struct Counts {
    int64_t calls = 0;
    int64_t runs = 0;     ///< Invocations of the function.
    int64_t retries = 0;  ///< Batches that failed, or whose outputs could not be split.
  };
  Counts counts() const;

 private:
  class Worker;

  /// Returns this process's worker. A forked process starts its own.
  Worker& worker() const;

  mutable std::atomic<Worker*> worker_;
};

}  // namespace torchsmash
