#pragma once

// What is taken out of a layer's calls before they enter its statistics.

#include <vector>

#include "torchsmash/calibration/layer_inputs.h"

namespace torchsmash {

/// The calls with their channels last and their padding gone: a product's as [rows, channels],
/// and a padded 1-D convolution's as one call for each sample.
std::vector<LayerCall> without_padding(const std::vector<LayerCall>& calls, at::IntArrayRef kernel);

/// Leaves out the samples that are not finite, and returns whether there were any.
bool drop_broken_samples(LayerCall& call);

/// After a `topk`, a sort or other routing, the same row of the two models may hold different
/// tokens. The difference between those is no drift, so the input stands in for such references.
void drop_unrelated_references(LayerCall& call);

}  // namespace torchsmash
