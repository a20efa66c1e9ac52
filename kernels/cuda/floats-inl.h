// Floats whose type is known only at run time.
//
// Like all of the kernels' source, this is in an unnamed namespace: a program can then hold both
// nvcc's version and the emulator's.
#pragma once

#include "kernels/cuda/ptx.h"

namespace torchsmash::kernels::cuda {
namespace {

inline constexpr int kThreads = Grid().threads;

TORCHSMASH_DEVICE std::byte* address_of(Floats floats, int64_t index) {
  return static_cast<std::byte*>(floats.data) + index * size_of(floats.type);
}

TORCHSMASH_DEVICE Floats from_index(Floats floats, int64_t index) {
  return {address_of(floats, index), floats.type};
}

/// Of the low half.
TORCHSMASH_DEVICE float widen(uint32_t pair, Type type) {
  return type == Type::kF16 ? ptx::widen<Type::kF16>(pair) : ptx::widen<Type::kBf16>(pair);
}

TORCHSMASH_DEVICE uint32_t narrow(float low, float high, Type type) {
  return type == Type::kF16 ? ptx::make_pair<Type::kF16>(low, high)
                            : ptx::make_pair<Type::kBf16>(low, high);
}

TORCHSMASH_DEVICE float load_float(Floats floats, int64_t index) {
  if (floats.type == Type::kF32) return ptx::load<float>(address_of(floats, index));
  return widen(ptx::load<uint16_t>(address_of(floats, index)), floats.type);
}

TORCHSMASH_DEVICE void store_float(Floats floats, int64_t index, float value) {
  if (floats.type == Type::kF32) return ptx::store(address_of(floats, index), value);
  ptx::store(address_of(floats, index), static_cast<uint16_t>(narrow(value, 0, floats.type)));
}

/// Stores those of four values from `first` on that lie within a row of `width`.
TORCHSMASH_DEVICE void store_quad(Floats row, int first, int width, const Quad& values) {
  std::byte* const to = address_of(row, first);
  const bool is_aligned = (reinterpret_cast<uintptr_t>(to) & (4 * size_of(row.type) - 1)) == 0;
  if (!is_aligned || first < 0 || first + 4 > width) {
    TORCHSMASH_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (first + i >= 0 && first + i < width) store_float(row, first + i, values[i]);
    }
  } else if (row.type == Type::kF32) {
    ptx::store(to, values);
  } else {
    ptx::store(to, Words<2>{{narrow(values[0], values[1], row.type),
                             narrow(values[2], values[3], row.type)}});
  }
}

/// Calls `visit` with the format as a template argument.
template <typename Visit>
void with_format(Format format, const Visit& visit) {
  switch (format) {
    case Format::kInt4:
      return visit.template operator()<Format::kInt4>();
    case Format::kInt5:
      return visit.template operator()<Format::kInt5>();
    case Format::kInt8:
      return visit.template operator()<Format::kInt8>();
    case Format::kSparseInt4:
      return visit.template operator()<Format::kSparseInt4>();
    case Format::kSparseHalf:
      return visit.template operator()<Format::kSparseHalf>();
  }
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
