// The per-weight plan that a saved model carries, and the rest of a weight's report.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "torchsmash/base/attachments.h"
#include "torchsmash/config/config.h"
#include "torchsmash/config/report.h"
#include "torchsmash/config/report_text.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// The config, those of its tokenizer and processor, and the plan. The plan is what `report` says
/// that the stored weights cannot: roles, algorithms, reasons, original sizes.
Attachments attachments_of(const SmashConfig& config, const SmashReport& report);

/// Copies those facts from the plan among `attachments`, if there is one, into `report`.
void apply_plan(const Attachments& attachments, SmashReport& report);

/// Each sets the format, the sizes and, unless it is `kDenseKernel`, the kernel.
void describe(const CompressedWeight& compressed, WeightReport& weight);
void describe(at::ScalarType type, WeightReport& weight);

/// The same for a tensor that is stored sparse, but is an ordinary one in memory.
void describe_sparse_tensor(const CompressedWeight& stored, WeightReport& weight);

}  // namespace torchsmash
