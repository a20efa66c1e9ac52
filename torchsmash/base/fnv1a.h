#pragma once

#include <cstdint>
#include <type_traits>

namespace torchsmash {

/// The 64-bit FNV-1a hash, with one step for each integer. It is the same on every platform.
template <typename Integers>
uint64_t fnv1a(const Integers& integers) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const std::make_unsigned_t<typename Integers::value_type> integer : integers)
    hash = (hash ^ integer) * 0x100000001B3;
  return hash;
}

}  // namespace torchsmash
