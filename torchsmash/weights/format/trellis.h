// The codec "trellis", which kernels/cpu/trellis.h defines.
#pragma once

#include "kernels/cpu/trellis.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

inline constexpr const char* kTrellisCodec = "trellis";
inline constexpr int kMaxTrellisBits = 5;

/// Throws unless trellis codes can have that width.
void check_trellis_bits(int64_t bits);

/// Converts a valid weight's `codebook`, which is f32 [2, entries].
kernels::Trellis trellis_of(const at::Tensor& codebook);
at::Tensor codebook_of(const kernels::Trellis& trellis, int bits);

/// Turns contiguous float32 codes [rows, columns], from the start of a run, into levels in place.
void to_trellis_levels(const CompressedWeight& weight, const at::Tensor& codes);

}  // namespace torchsmash
