#pragma once

#include "torchsmash/base/progress.h"
#include "torchsmash/config/config.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// The arguments of `Pass::run`. A pass must leave the model unchanged. It puts its results in
/// `pending`, and can run the model on them with `ScopedWeights`.
struct PassContext {
  const Model& model;
  const SmashConfig& config;
  PendingModel& pending;
  const ProgressCallback& progress;

  /// Updates the report with a layer's new contents in `pending`, and notes that `algorithm` made
  /// them.
  void record(size_t layer, const std::string& algorithm) const;
};

/// Adds the attachments of a result to `model`, and runs the `serve` functions of the config's
/// passes.
void finish_model(Model& model, const SmashConfig& config, const SmashReport& report);

}  // namespace torchsmash
