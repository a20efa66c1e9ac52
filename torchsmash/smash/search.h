// The search of `mixed_precision`.
#pragma once

#include <functional>

#include "torchsmash/progress.h"
#include "torchsmash/smash/config.h"
#include "torchsmash/smash/staged.h"

namespace torchsmash {

struct SearchInputs {
  Model model;
  const Staged& blank;  ///< The model as it is.
  const SmashConfig& config;
  std::function<int64_t(const Staged&)> file_bytes;
  ProgressCallback progress;
};

/// The best weights within the config's budgets. The model stays as it is.
Staged search_plan(const SearchInputs& inputs);

}  // namespace torchsmash
