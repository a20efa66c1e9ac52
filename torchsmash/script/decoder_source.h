#pragma once

#include <string>

#include "torchsmash/weights/compressed_weight.h"

namespace torchsmash {

/// TorchScript statements, one a line, that compute `weight` with stock ops and leave it in `w`.
/// They read each part from the attribute `prefix` + its name.
std::string decoder_source(const CompressedWeight& weight, const std::string& prefix);

}  // namespace torchsmash
