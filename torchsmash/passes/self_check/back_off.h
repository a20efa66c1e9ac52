#pragma once

#include "torchsmash/base/progress.h"
#include "torchsmash/passes/self_check/output_check.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// Compresses `blank` with the default recipe in `config`. While the loss is beyond the bound, it
/// gives the layers at fault more precision and starts again. Throws if that does not help.
PendingModel compress_within_bound(const Model& model, PendingModel blank,
                                   const SmashConfig& config, const OutputCheck& check,
                                   const ProgressCallback& progress);

}  // namespace torchsmash
