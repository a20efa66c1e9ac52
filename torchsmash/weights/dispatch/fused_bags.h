#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Bags of rows, for `at::embedding_bag`'s arguments.
struct Bags {
  at::Tensor indices;
  at::Tensor offsets;
  at::Tensor weights;  ///< Undefined, or one for each index.
  bool includes_last_offset = false;
  bool takes_mean = false;
  int64_t padding = -1;
};

/// The four results of `at::embedding_bag`, without a copy of the rows. Empty if it needs a
/// gradient, or if the arguments are unusual or wrong, which leaves them to LibTorch.
std::vector<at::Tensor> fused_bags(const PackedWeight& table, const Bags& bags,
                                   at::ScalarType type);

}  // namespace torchsmash
