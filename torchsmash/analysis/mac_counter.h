#pragma once

#include <cstdint>
#include <functional>

#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// Counts the multiply-accumulates (MACs) of the matmuls, convolutions, attention and recurrent
/// layers that `work` runs. A packed or pruned weight counts as a dense one.
int64_t count_macs(const std::function<void()>& work);

int64_t convolution_macs(at::IntArrayRef input, at::IntArrayRef weight,
                         const ConvolutionGeometry& geometry);

}  // namespace torchsmash
