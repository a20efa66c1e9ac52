#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels/cpu/matmul.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {

/// Schedules a matmul across threads: it is split into passes over the inputs, and each pass into
/// runs of panels.
///
/// Cores that share their units with others run at different speeds. So a thread starts on passes
/// of its own, and then helps with the others'. To help it must prepare that pass's inputs again,
/// which costs less than a second barrier and leaves them in its own cache.
class Schedule {
 public:
  Schedule(int64_t count, int64_t input_bytes, kernels::Range panels, int64_t columns)
      : count_(count), panels_(panels) {
    const int64_t all = panels.end - panels.begin;
    threads_ = at::in_parallel_region()
                   ? 1
                   : std::clamp<int64_t>(all * kernels::kPanelRows * columns * count / kGrain, 1,
                                         at::get_num_threads());
    // Each pass reads the whole weight, so it takes as many inputs as stay in the L2 cache.
    constexpr int64_t kCacheBytes = 640 << 10;
    constexpr int64_t kMinInputs = 48;
    int64_t passes = kernels::divide_up(
        count, std::clamp(kCacheBytes / input_bytes, kMinInputs, kernels::kInputsPerPass));
    // Preparing an input costs about what reading this many rows of the weight does.
    constexpr int64_t kInputCost = 6;
    if (kInputCost * count > all * kernels::kPanelRows)
      passes = std::min(count, kernels::round_up(passes, threads_));
    next_ = std::vector<Counter>(passes);
    // A short run would not make up for starting its streams from memory.
    constexpr int64_t kMinMacs = 4 << 20;
    const int64_t sharers = kernels::divide_up(threads_, passes);
    const int64_t least = std::max<int64_t>(
        count == 1 ? 12 : 1, kMinMacs / (kernels::kPanelRows * columns * (count / passes + 4)));
    least_ =
        all < 4 * least * sharers && passes <= threads_ ? kernels::divide_up(all, sharers) : least;
  }

  int64_t threads() const { return threads_; }

  /// Calls `start(inputs)` for each pass that `thread` works on, and `work(inputs, panels)` for its
  /// runs.
  template <typename Start, typename Work>
  void serve(int64_t thread, const Start& start, const Work& work) {
    const int64_t first = thread * passes() / threads_;
    const int64_t own = std::max<int64_t>(1, (thread + 1) * passes() / threads_ - first);
    for (int64_t i = 0; i < passes(); ++i) {
      const int64_t pass = (first + (i < own ? i : passes() - 1 - (i - own))) % passes();
      constexpr int64_t kPanelsWorthHelping = 8;
      const int64_t done = next_[pass].panels.load(std::memory_order_relaxed);
      if (i >= own && done > 0 && panels_.end - panels_.begin - done < kPanelsWorthHelping)
        continue;
      const kernels::Range inputs = {count_ * pass / passes(), count_ * (pass + 1) / passes()};
      kernels::Range run = claim(pass);
      if (run.begin < run.end) start(inputs);
      for (; run.begin < run.end; run = claim(pass)) work(inputs, run);
    }
  }

 private:
  struct alignas(kernels::kLineBytes) Counter {
    std::atomic<int64_t> panels = 0;
  };

  int64_t passes() const { return std::ssize(next_); }

  /// Runs get shorter towards the end, so that the threads finish together.
  kernels::Range claim(int64_t pass) {
    std::atomic<int64_t>& next = next_[pass].panels;
    const int64_t left = panels_.end - panels_.begin - next.load(std::memory_order_relaxed);
    const int64_t size = std::max(least_, threads_ == 1 ? left : left / (2 * threads_));
    const int64_t begin = panels_.begin + next.fetch_add(size, std::memory_order_relaxed);
    return {begin, std::min(begin + size, panels_.end)};
  }

  int64_t count_;
  kernels::Range panels_;
  int64_t threads_;
  int64_t least_;
  std::vector<Counter> next_;
};

}  // namespace torchsmash
