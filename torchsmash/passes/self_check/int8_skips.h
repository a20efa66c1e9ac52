#pragma once

#include "torchsmash/distributed/collectives.h"
#include "torchsmash/passes/self_check/output_check.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// Lets skip connections carry the codes of the static convolutions, if `check` finds that this
/// costs little. A range is fitted to one layer, so it may clip or coarsen a channel that only the
/// skip connection needs. `pending` must have its measured quality, which is kept up to date.
void try_int8_skips(const Model& model, PendingModel& pending, const OutputCheck& check,
                    const Collectives& collectives);

}  // namespace torchsmash
