#pragma once

#include "kernels/cuda/decode-inl.h"
#include "kernels/cuda/multiply-inl.h"
#include "kernels/cuda/select-inl.h"
#include "kernels/cuda/tile-inl.h"
#include "kernels/cuda/transform-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

inline void launch_product(const Target& target, const Product& product) {
  product.x.type == Type::kF16 ? launch_multiply<Type::kF16>(target, product)
                               : launch_multiply<Type::kBf16>(target, product);
}

constexpr Kernels kKernels = {launch_tile,    launch_decode_stored, launch_decode_tiled,
                              launch_product, launch_transform,     launch_select};

}  // namespace
}  // namespace torchsmash::kernels::cuda
