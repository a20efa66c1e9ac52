#pragma once

#include <string>
#include <vector>

#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/model/replacements.h"

namespace torchsmash {

struct Recovered {
  std::string distance;
  double before = 0;  ///< On the held-out batches.
  double after = 0;
  int64_t best_step = 0;
  std::vector<size_t> changed = {};  ///< Layers.
};

/// The names of `Distill::Train`.
inline constexpr std::array kTrainings = {"auto", "scales", "adapters", "weights"};

DataModule training_set(const DataModule& data);

/// Trains the chosen layers of `student` until the model, run on them, gives what it gives now.
/// It trains on the data's training set if there is one, and keeps the best of a few checks.
Recovered distill(const Model& model, Replacements& student, const std::vector<bool>& chosen,
                  const std::vector<bool>& is_pruned, const DataModule& data,
                  const Distill& options, const ProgressCallback& progress);

}  // namespace torchsmash
