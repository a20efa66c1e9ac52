#pragma once

#include <optional>
#include <vector>

#include "torchsmash/data/batch.h"
#include "torchsmash/model/replacements.h"

namespace torchsmash {

/// Predicts, from one backward pass for each batch, the `OutputDivergence` that each packed weight
/// of `trial` causes on its own. It leaves out the rounding of activations. A layer has no
/// prediction if no gradient reaches it, if it is also looked up, or if it has too few outputs for
/// the noise to average out.
std::vector<std::optional<double>> predict_losses(const Model& model, const Replacements& trial,
                                                  const std::vector<Batch>& batches,
                                                  std::optional<int64_t> class_axis);

}  // namespace torchsmash
