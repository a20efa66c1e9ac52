#pragma once

// Filters that a layer's calls go through before they enter its statistics.

#include <vector>

#include "torchsmash/calibration/layer_inputs.h"

namespace torchsmash {

/// Moves channels last and removes padding. A matmul's input becomes [rows, channels], and a padded
/// 1-D convolution becomes one call for each sample.
std::vector<LayerCall> without_padding(const std::vector<LayerCall>& calls, at::IntArrayRef kernel);

/// Leaves out the samples that are not finite, and returns whether there were any.
bool drop_broken_samples(LayerCall& call);

/// After a `topk`, a sort or other routing, the same row may hold different tokens in the float and
/// the compressed model. That difference is not drift, so the input replaces such references.
void drop_unrelated_references(LayerCall& call);

}  // namespace torchsmash
