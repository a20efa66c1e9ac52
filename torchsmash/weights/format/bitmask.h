// Rows of flags or codes as packed bits.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace torchsmash {

/// uint8 or bool [rows, count] as uint8 [rows, ceil(count * bits / 8)].
at::Tensor pack_rows(const at::Tensor& codes, int bits);

/// The inverse, as uint8.
at::Tensor unpack_rows(const at::Tensor& packed, int bits, int64_t count);

inline at::Tensor to_bitmask(const at::Tensor& flags) { return pack_rows(flags, 1); }

inline at::Tensor from_bitmask(const at::Tensor& bitmask, int64_t columns) {
  return unpack_rows(bitmask, 1, columns).view(at::kBool);
}

/// The set bits among the first `columns` of one row.
int64_t count_bits(const uint8_t* row, int64_t columns);

/// The same for all rows.
int64_t count_bits(const at::Tensor& bitmask, int64_t columns);

}  // namespace torchsmash
