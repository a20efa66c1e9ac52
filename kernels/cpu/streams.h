// One row's codes of a block, to and from the streams of bits that panels.h describes.
#pragma once

#include <bit>

#include "kernels/cpu/panels.h"

namespace torchsmash::kernels {

using BlockCodes = std::array<uint8_t, kLongBlock>;
using BlockQuads = std::array<uint32_t, kLongBlock / 4>;

constexpr uint32_t low_bits_of_bytes(int bits) { return ((1U << bits) - 1) * 0x01010101U; }

/// Writes `quads` times four codes as streams of bits. `words` is a row's lane of the first word,
/// and `stride` leads to that of the next.
inline void store_streams(const BlockCodes& codes, int quads, int bits, uint32_t* words,
                          int64_t stride = kPanelRows) {
  const auto values = std::bit_cast<BlockQuads>(codes);
  for (int quad = 0; quad < quads; ++quad) {
    uint32_t* const word = words + quad * bits / 8 * stride;
    const int room = 8 - quad * bits % 8;
    word[0] |= (values[quad] & low_bits_of_bytes(room)) << (8 - room);
    if (room < bits) word[stride] |= (values[quad] >> room) & low_bits_of_bytes(bits - room);
  }
}

inline BlockCodes load_streams(int quads, int bits, const uint32_t* words,
                               int64_t stride = kPanelRows) {
  BlockQuads values = {};
  for (int quad = 0; quad < quads; ++quad) {
    const uint32_t* const word = words + quad * bits / 8 * stride;
    const int room = 8 - quad * bits % 8;
    values[quad] = (word[0] >> (8 - room)) & low_bits_of_bytes(std::min(room, bits));
    if (room < bits) values[quad] |= (word[stride] & low_bits_of_bytes(bits - room)) << room;
  }
  return std::bit_cast<BlockCodes>(values);
}

}  // namespace torchsmash::kernels
