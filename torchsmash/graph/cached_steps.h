// DeepCache (Ma et al. 2023) for a graph: most calls reuse what some of its blocks computed.
#pragma once

#include <set>

#include "torchsmash/base/target_modules.h"
#include "torchsmash/graph/graph.h"

namespace torchsmash {

/// Returns those of a model's module `paths` that `targets` name, and throws for a glob that
/// matches none.
std::set<std::string> choose_blocks(const std::vector<std::string>& paths,
                                    const TargetModules& targets);

/// Serves one sequence of calls at a time.
class CachedSteps {
 public:
  /// `is_in_block` has a flag for each node.
  CachedSteps(const Graph& graph, std::vector<bool> is_in_block, int64_t interval);

  /// Runs the whole graph once in `interval` calls, and whenever the inputs' shapes change.
  c10::Stack run(c10::Stack inputs);

  /// Empties the cache.
  void reset();
  int64_t interval() const { return interval_; }
  void set_interval(int64_t interval);

 private:
  Graph whole_;  ///< It returns copies of the cached values after its own outputs.
  Graph rest_;   ///< It takes those values after its own inputs.
  int64_t interval_ = 1;
  int64_t age_ = 0;  ///< Calls since the cache was filled; 0 if it is empty.
  std::vector<std::vector<int64_t>> shapes_;
  c10::Stack stored_;
};

}  // namespace torchsmash
