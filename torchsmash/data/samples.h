#pragma once

#include "torchsmash/data/batch.h"

namespace torchsmash {

/// Returns the batch size: the first axis of the first input, or 1 if that is a scalar.
inline int64_t samples_in(const Batch& batch) {
  const at::Tensor& first = batch.inputs.at(0);
  return first.defined() && first.dim() > 0 ? first.size(0) : 1;
}

}  // namespace torchsmash
