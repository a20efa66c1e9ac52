// The per-weight records that a saved model carries in "plan.json", and the rest of a weight's
// report.
#pragma once

#include <ATen/core/Tensor.h>

#include "torchsmash/base/attachments.h"
#include "torchsmash/config/config.h"
#include "torchsmash/config/report.h"
#include "torchsmash/config/report_text.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// Returns the attachments of a result: the config, those of its tokenizer and processor, and the
/// per-weight records. The records hold what `report` knows and the stored weights cannot tell:
/// roles, algorithms, reasons and original sizes.
Attachments attachments_of(const SmashConfig& config, const SmashReport& report);

/// Copies the per-weight records among `attachments`, if there are any, into `report`.
void restore_weight_records(const Attachments& attachments, SmashReport& report);

/// Each sets the format, the sizes and, unless it is `kDenseKernel`, the kernel.
void describe(const CompressedWeight& compressed, WeightReport& weight);
void describe(at::ScalarType type, WeightReport& weight);

/// Describes a tensor that is stored sparse, but is an ordinary one in memory.
void describe_sparse_tensor(const CompressedWeight& stored, WeightReport& weight);

}  // namespace torchsmash
