// How a product with one input reads its weight, which differs between makes of CPU.
#pragma once

#include <cstdint>

namespace torchsmash::kernels {

constexpr int kMaxStreams = 6;

/// Such a product is bound by how many reads a core has in flight. No result depends on this.
struct Streaming {
  int streams;          ///< The number of places that are read in turn.
  int64_t ahead_bytes;  ///< The prefetch distance in each of them.
  bool into_l1;         ///< Otherwise lines are prefetched into L2.
};

/// The pattern for this CPU.
extern const Streaming kStreaming;

}  // namespace torchsmash::kernels
