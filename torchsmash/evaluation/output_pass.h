// The single pass over the data that updates all stateful metrics.
#pragma once

#include <vector>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/distributed/collectives.h"
#include "torchsmash/evaluation/metric.h"
#include "torchsmash/evaluation/output_cache.h"

namespace torchsmash {

/// Holds what the pairwise metrics need from the reference model.
struct ReferenceOutputs {
  struct Kept {
    std::vector<int64_t> shape;   ///< The shape of the whole output.
    std::vector<size_t> numbers;  ///< A cache index for each pairwise update.
  };

  std::string model;
  OutputCache cache;
  std::vector<Kept> batches = {};  ///< Only this process's batches are kept.
  bool is_complete = false;
};

/// Returns a result for each metric. If `reference` is not complete yet, `model` becomes the
/// reference, and the pairwise metrics return nothing.
std::vector<std::optional<MetricResult>> score_outputs(const Model& model, const DataModule& data,
                                                       const std::vector<StatefulMetric*>& metrics,
                                                       ReferenceOutputs& reference,
                                                       const Collectives& collectives,
                                                       const ProgressCallback& progress);

/// Returns the result of `work`, and prefixes `place` to the message of any error that it throws.
auto naming_errors(const std::string& place, const auto& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{}: {}", place, error.what()));
  } catch (const c10::Error& error) {
    fail("{}: {}", place, first_line(error));
  }
}

}  // namespace torchsmash
