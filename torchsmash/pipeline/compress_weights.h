#pragma once

#include "torchsmash/algorithms/common/weight_rows.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/config/config.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

enum class Purpose {
  kResult,
  /// Each layer is calibrated on the float model's inputs, and it is no error if none is
  /// compressed.
  kTrial,
  /// A trial whose codes mean nothing, as only their size is wanted.
  kSizes,
};

/// Takes the weights of `pending` through the config's algorithms, calibrating on `data`.
PendingModel compress_weights(const Model& model, PendingModel pending, const SmashConfig& config,
                              const DataModule& data, Purpose purpose,
                              const ProgressCallback& progress);

/// Returns the rows of each weight. `read` is null for the weights that no algorithm can take.
std::vector<WeightRows> weights_of(const PendingModel& pending);

}  // namespace torchsmash
