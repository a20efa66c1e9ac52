#pragma once

#include <cstdint>
#include <functional>

#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// The multiply-accumulates that `work` asks of LibTorch in products, convolutions, attention and
/// recurrent layers. A packed or pruned weight counts as a dense one.
int64_t count_macs(const std::function<void()>& work);

int64_t convolution_macs(at::IntArrayRef input, at::IntArrayRef weight,
                         const ConvolutionGeometry& geometry);

}  // namespace torchsmash
