// The per-weight plan that a saved model carries, and the rest of a weight's report.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "torchsmash/attachments.h"
#include "torchsmash/smash/report.h"
#include "torchsmash/weights/packed_weight.h"

namespace torchsmash {

inline constexpr const char* kPlanAttachment = "plan.json";
inline constexpr const char* kConfigAttachment = "smash_config.json";

/// The kernel of a packed weight that each call dequantizes.
inline constexpr const char* kDenseKernel = "dense";

/// What `report` says that the stored weights cannot: roles, algorithms, reasons, original sizes.
std::string plan_text(const SmashReport& report);

/// Copies those facts from the plan among `attachments`, if there is one, into `report`.
void apply_plan(const Attachments& attachments, SmashReport& report);

/// Each sets the format, the sizes and, unless it is `kDenseKernel`, the kernel.
void describe(const CompressedWeight& compressed, const PackedWeight& packed, WeightReport& weight);
void describe(at::ScalarType type, WeightReport& weight);

}  // namespace torchsmash
