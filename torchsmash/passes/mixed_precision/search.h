// The search of `mixed_precision`.
#pragma once

#include <functional>

#include "torchsmash/base/progress.h"
#include "torchsmash/config/config.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

struct SearchInputs {
  Model model;
  const PendingModel& blank;  ///< The model as it is.
  const SmashConfig& config;
  std::function<int64_t(const PendingModel&)> file_bytes;
  ProgressCallback progress;
};

/// The best weights within the config's budgets. The model stays as it is.
PendingModel search_plan(const SearchInputs& inputs);

}  // namespace torchsmash
