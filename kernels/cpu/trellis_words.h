// One row's trellis codes of a block, to and from its words.
//
// A kernel takes each code out twice, so no code's table index straddles two words as in a stream
// of bits. Each byte of a row holds the codes c0 to c7 of one column in each quad, from its lowest
// bit on:
//
// - 2 and 4 bits are plain streams.
// - 5 bits are a stream of the four low bits, and a fifth word with the signs.
// - 3 bits are [c0, c1, the top of c6], [c2, c3, the top of c7] and [the lowest bits of c6 and of
//   c7, c4, c5].
#pragma once

#include "kernels/cpu/streams.h"

namespace torchsmash::kernels {

/// `words` is a row's lane of the block's first word, and all of them are zero.
inline void store_trellis_words(const BlockCodes& codes, int bits, uint32_t* words) {
  constexpr uint32_t kLowest = low_bits_of_bytes(1);
  auto c = std::bit_cast<BlockQuads>(codes);
  if (bits == 3) {
    words[0] = c[0] | c[1] << 3U | (c[6] & ~kLowest) << 5U;
    words[kPanelRows] = c[2] | c[3] << 3U | (c[7] & ~kLowest) << 5U;
    words[2 * kPanelRows] = (c[6] & kLowest) | (c[7] & kLowest) << 1U | c[4] << 2U | c[5] << 5U;
    return;
  }
  for (size_t quad = 0; bits == 5 && quad < c.size(); ++quad) {
    words[4 * kPanelRows] |= (c[quad] >> 4U & kLowest) << quad;
    c[quad] &= low_bits_of_bytes(4);
  }
  store_streams(std::bit_cast<BlockCodes>(c), kLongBlock / 4, std::min(bits, 4), words);
}

inline BlockCodes load_trellis_words(int bits, const uint32_t* words) {
  const auto field = [&](int word, size_t first, int width) {
    return words[word * kPanelRows] >> first & low_bits_of_bytes(width);
  };
  if (bits == 3) {
    return std::bit_cast<BlockCodes>(BlockQuads{field(0, 0, 3), field(0, 3, 3), field(1, 0, 3),
                                                field(1, 3, 3), field(2, 2, 3), field(2, 5, 3),
                                                field(0, 6, 2) << 1U | field(2, 0, 1),
                                                field(1, 6, 2) << 1U | field(2, 1, 1)});
  }
  auto c = std::bit_cast<BlockQuads>(load_streams(kLongBlock / 4, std::min(bits, 4), words));
  for (size_t quad = 0; bits == 5 && quad < c.size(); ++quad) c[quad] |= field(4, quad, 1) << 4U;
  return std::bit_cast<BlockCodes>(c);
}

}  // namespace torchsmash::kernels
