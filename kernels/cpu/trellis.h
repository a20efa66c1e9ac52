// The trellis code, which runs down the columns of a weight matrix.
//
// A weight's level depends on its own code and on two codes above it. So a code of b bits chooses
// among far more than 2^b levels, and a search over a whole column finds a close sequence of them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace torchsmash::kernels {

/// The rows form runs of this length. Above the first row of a run, all codes count as zero.
inline constexpr int64_t kTrellisRows = 256;

/// How far above a row the second code lies.
constexpr int trellis_lag(int bits) { return bits < 4 ? 6 - bits : 2; }

/// A table is indexed by a code's lowest four bits.
constexpr int trellis_entries(int bits) { return bits < 4 ? 1 << bits : 16; }

/// Levels lie from minus this to one less than it. Narrow ones let x86 sum products in 16 bits.
constexpr int trellis_center(int bits) { return bits == 5 ? 64 : 32; }

/// The floats of scratch that a search of one run takes.
constexpr int64_t trellis_scratch_floats(int bits) {
  return (kTrellisRows + 1) << (std::min(bits, 4) * trellis_lag(bits));
}

struct Trellis {
  std::array<int8_t, 16> mixed = {};     ///< For a row's code XOR the one `trellis_lag` above it.
  std::array<int8_t, 16> previous = {};  ///< For the code just above it.

  /// A fifth bit mirrors the level.
  constexpr int level(unsigned mixed_code, unsigned previous_code) const {
    const int sum = mixed[mixed_code % 16] + previous[previous_code % 16];
    return mixed_code < 16 ? sum : -1 - sum;
  }
};

}  // namespace torchsmash::kernels
