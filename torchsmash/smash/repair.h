#pragma once

#include "torchsmash/progress.h"
#include "torchsmash/smash/output_check.h"
#include "torchsmash/smash/staged.h"

namespace torchsmash {

/// Compresses `blank` with the default recipe in `config`. While the loss is beyond the bound, it
/// gives the layers at fault more precision and starts again. Throws if that does not help.
Staged stage_within_bound(const Model& model, Staged blank, const SmashConfig& config,
                          const OutputCheck& check, const ProgressCallback& progress);

}  // namespace torchsmash
