// Rows of flags or codes as packed bits.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace torchsmash {

/// Bit-packs uint8 or bool [rows, count] into uint8 [rows, ceil(count * bits / 8)].
at::Tensor pack_rows(const at::Tensor& codes, int bits);

/// Undoes `pack_rows`, and returns uint8 [rows, count].
at::Tensor unpack_rows(const at::Tensor& packed, int bits, int64_t count);

inline at::Tensor to_bitmask(const at::Tensor& flags) { return pack_rows(flags, 1); }

inline at::Tensor from_bitmask(const at::Tensor& bitmask, int64_t columns) {
  return unpack_rows(bitmask, 1, columns).view(at::kBool);
}

/// Counts the set bits among the first `columns` of one row.
int64_t count_bits(const uint8_t* row, int64_t columns);

/// Counts the set bits among the first `columns` of all rows.
int64_t count_bits(const at::Tensor& bitmask, int64_t columns);

}  // namespace torchsmash
