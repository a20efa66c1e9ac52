#include "torchsmash/weights/format/bitmask.h"

#include <ATen/ATen.h>

#include <bit>

#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {

at::Tensor pack_rows(const at::Tensor& codes, int bits) {
  const at::Tensor bytes = codes.cpu().contiguous();
  const int64_t count = bytes.size(1);
  at::Tensor packed = at::empty({bytes.size(0), packed_bytes(count, bits)}, at::kByte);
  for_rows(bytes.size(0), count, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      pack_bits(std::span(row_of<uint8_t>(bytes, row), count), bits, row_of<uint8_t>(packed, row));
    }
  });
  return packed;
}

at::Tensor unpack_rows(const at::Tensor& packed, int bits, int64_t count) {
  const at::Tensor bytes = packed.contiguous();
  at::Tensor codes = at::empty({bytes.size(0), count}, at::kByte);
  for_rows(bytes.size(0), count, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      unpack_bits(row_of<uint8_t>(bytes, row), bits, std::span(row_of<uint8_t>(codes, row), count));
    }
  });
  return codes;
}

int64_t count_bits(const uint8_t* row, int64_t columns) {
  int64_t count = 0;
  for (const uint8_t byte : std::span(row, columns / 8)) count += std::popcount(byte);
  if (columns % 8 != 0) count += std::popcount(row[columns / 8] & ((1U << (columns % 8)) - 1));
  return count;
}

int64_t count_bits(const at::Tensor& bitmask, int64_t columns) {
  const at::Tensor bytes = bitmask.contiguous();
  int64_t count = 0;
  for (int64_t row = 0; row < bytes.size(0); ++row) {
    count += count_bits(row_of<uint8_t>(bytes, row), columns);
  }
  return count;
}

}  // namespace torchsmash
