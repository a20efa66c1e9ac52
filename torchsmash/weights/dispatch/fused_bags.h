#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// The arguments of `at::embedding_bag`.
struct Bags {
  at::Tensor indices;
  at::Tensor offsets;
  at::Tensor weights;  ///< Undefined, or one for each index.
  bool includes_last_offset = false;
  bool takes_mean = false;
  int64_t padding = -1;
};

/// Computes the four results of `at::embedding_bag` without materializing the rows. The result is
/// empty if it needs a gradient, or if the arguments are unusual or wrong, which leaves them to
/// LibTorch.
std::vector<at::Tensor> fused_bags(const PackedWeight& table, const Bags& bags,
                                   at::ScalarType type);

}  // namespace torchsmash
