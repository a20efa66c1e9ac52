// The one pass over the data that feeds all stateful metrics.
#pragma once

#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/distributed/collectives.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/evaluation/output_cache.h"

namespace torchsmash {

/// What pairwise metrics need of the first model.
struct ReferenceOutputs {
  struct Kept {
    std::vector<int64_t> shape;   ///< Of the whole output.
    std::vector<size_t> numbers;  ///< In the cache, for each part that a pairwise metric saw.
  };

  std::string model;
  OutputCache cache;
  std::vector<Kept> batches = {};  ///< Of this process.
  bool is_complete = false;
};

/// A result for each metric. Unless `reference` is complete, this completes it from `model`, and
/// the pairwise metrics give nothing.
std::vector<std::optional<MetricResult>> score_outputs(const Model& model, const DataModule& data,
                                                       const std::vector<StatefulMetric*>& metrics,
                                                       ReferenceOutputs& reference,
                                                       const Collectives& collectives,
                                                       const ProgressCallback& progress);

/// Runs `work`, and puts `place` ahead of any error that it throws.
void naming_errors(const std::string& place, const std::function<void()>& work);

}  // namespace torchsmash
