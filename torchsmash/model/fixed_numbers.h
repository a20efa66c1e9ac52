#pragma once

// Filter banks, Fourier bases, frequencies, coordinates and bins take the place of a weight in a
// matmul, but were not learned, and no training has made the model robust to errors in them.

#include "torchsmash/model/layers.h"

namespace torchsmash {

/// The reason that is reported for skipping such a tensor.
inline constexpr const char* kFixedNumbers = "fixed numbers, not a learned weight";

/// Whether a matrix follows a formula: its rows or its columns are waves or ramps, or it has only
/// one sign although nothing says that it `is_trained`.
bool looks_fixed(const at::Tensor& matrix, bool is_trained);

/// Whether a tensor is a position embedding, looked up or added, that is too large to keep in
/// floats.
bool is_large_embedding(int64_t elements, const Usage& usage);

}  // namespace torchsmash
