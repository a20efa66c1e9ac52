#pragma once

#include "kernels/cuda/decode-inl.h"
#include "kernels/cuda/multiply-inl.h"
#include "kernels/cuda/select-inl.h"
#include "kernels/cuda/tile-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

constexpr Kernels kKernels = {launch_tile, launch_decode_stored, launch_decode_tiled,
                              launch_multiply, launch_select};

}  // namespace
}  // namespace torchsmash::kernels::cuda
