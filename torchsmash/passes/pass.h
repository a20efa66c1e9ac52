#pragma once

#include "torchsmash/base/progress.h"
#include "torchsmash/config/config.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// What `Pass::run` works on. The model must be as it was when the pass ends: a pass puts its
/// results in `pending`, and `ScopedWeights` runs the model on those meanwhile.
struct PassContext {
  const Model& model;
  const SmashConfig& config;
  PendingModel& pending;
  const ProgressCallback& progress;

  /// Reports the new contents of a layer in `pending`, and that `algorithm` made them.
  void record(size_t layer, const std::string& algorithm) const;
};

/// Gives `model` the attachments of a result, and what the config's passes set up for serving.
void finish_model(Model& model, const SmashConfig& config, const SmashReport& report);

}  // namespace torchsmash
