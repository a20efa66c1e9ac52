// Chooses and writes the pattern of a weight with zeros.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

struct Encoding {
  enum class Kind { kDense, kBitmask, kNm };

  Kind kind = Kind::kDense;
  NmPattern pattern;
};

Encoding encoding_of(const CompressedWeight& weight);

/// Whether the elements that are not kept must read as exactly zero, even if that takes more bytes.
enum class Zeros { kPruned, kIncidental };

/// The smallest encoding of values like those of `sample`, where the bitmask `kept` has the rows of
/// the whole weight. In a tie it prefers dense, then N:M.
Encoding smallest_encoding(const CompressedWeight& sample, const at::Tensor& kept, Zeros zeros);

/// Drops the elements of a dense weight that the bitmask `kept` leaves out, and any others that are
/// zero. An N:M pattern must have room for the kept ones. `Kind::kDense` changes nothing.
CompressedWeight encode(CompressedWeight weight, const at::Tensor& kept, const Encoding& encoding);

/// Wraps a matrix as an unquantized weight of its own type, or of f32 for f64.
CompressedWeight float_weight(const at::Tensor& matrix);

/// Returns a lossless sparse encoding of a tensor, if that makes a file smaller.
std::optional<CompressedWeight> sparse_form(const at::Tensor& tensor);

/// Counts the elements that a sparse weight does not store.
int64_t count_holes(const CompressedWeight& weight);

}  // namespace torchsmash
