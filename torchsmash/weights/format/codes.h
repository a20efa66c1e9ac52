// The bit packing and the named codebooks of `CompressedWeight`.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

namespace torchsmash {

/// Rounds a value below 2^22 to the nearest integer, in a form that vectorizes.
inline float rounded(float value) {
  constexpr float kRounder = 0x1.8p23F;
  return value + kRounder - kRounder;
}

using CodebookLevels = std::array<float, 16>;

/// The NF4 levels: quantiles of a normal distribution, from QLoRA (Dettmers et al. 2023).
inline constexpr CodebookLevels kNf4Levels = {-1.0F,
                                              -0.6961928009986877F,
                                              -0.5250730514526367F,
                                              -0.39491748809814453F,
                                              -0.28444138169288635F,
                                              -0.18477343022823334F,
                                              -0.09105003625154495F,
                                              0.0F,
                                              0.07958029955625534F,
                                              0.16093020141124725F,
                                              0.24611230194568634F,
                                              0.33791524171829224F,
                                              0.44070982933044434F,
                                              0.5626170039176941F,
                                              0.7229568362236023F,
                                              1.0F};

/// The levels of ggml's IQ4_NL. Zero is not among them.
inline constexpr CodebookLevels kIq4NlLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                1,    13,   25,  38,  53,  69,  89,  113};

constexpr int64_t packed_bytes(int64_t count, int bits) { return (count * bits + 7) / 8; }

/// Bit-packs `codes` into `packed_bytes(codes.size(), bits)` bytes.
inline void pack_bits(std::span<const uint8_t> codes, int bits, uint8_t* packed) {
  uint32_t pending = 0;
  int held = 0;
  for (const uint32_t code : codes) {
    pending |= code << held;
    held += bits;
    if (held >= 8) {
      *packed++ = static_cast<uint8_t>(pending);
      pending >>= 8U;
      held -= 8;
    }
  }
  if (held > 0) *packed = static_cast<uint8_t>(pending);
}

inline void unpack_bits(const uint8_t* packed, int bits, std::span<uint8_t> codes) {
  // Eight codes fill whole bytes. Three steps spread their halves, quarters and eighths apart.
  const auto spread = [](uint64_t word, uint64_t ones, int width, int gap) {
    const uint64_t low = (ones << width) - ones;
    return (word & low) | ((word >> width) & low) << gap;
  };
  for (; std::ssize(codes) * bits >= 64; codes = codes.subspan(8), packed += bits) {
    uint64_t word = 0;
    std::memcpy(&word, packed, 8);
    word = spread(word, 1, 4 * bits, 32);
    word = spread(word, 0x1'0000'0001, 2 * bits, 16);
    word = spread(word, 0x1'0001'0001'0001, bits, 8);
    std::memcpy(codes.data(), &word, 8);
  }
  uint32_t pending = 0;
  int held = 0;
  for (uint8_t& code : codes) {
    if (held < bits) {
      pending |= uint32_t{*packed++} << held;
      held += 8;
    }
    code = static_cast<uint8_t>(pending & ((1U << bits) - 1));
    pending >>= bits;
    held -= bits;
  }
}

}  // namespace torchsmash
