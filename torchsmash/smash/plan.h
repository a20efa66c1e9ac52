// The per-weight plan that a saved model carries, and the rest of a weight's report.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "torchsmash/attachments.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/smash/config.h"
#include "torchsmash/smash/report.h"
#include "torchsmash/weights/compressed_weight.h"

namespace torchsmash {

/// The kernel of a packed weight that each call dequantizes.
inline constexpr const char* kDenseKernel = "dense";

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

SmashReport inspect(const ModelFile& file);

}  // namespace torchsmash
