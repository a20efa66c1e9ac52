#pragma once

#include <cstdint>
#include <vector>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

inline bool has_values(const CompressedWeight& weight) { return weight.bits != 0; }
inline bool has_codes(const CompressedWeight& weight) {
  return has_values(weight) && weight.bits <= 8;
}
inline bool has_factors(const CompressedWeight& weight) { return weight.low_rank_up.defined(); }

inline bool is_sparse(const CompressedWeight& weight) {
  return weight.bitmask.defined() || weight.positions.defined();
}

/// Returns `low_rank_up * low_rank_down` as float32 [rows, columns].
at::Tensor product_of_factors(const CompressedWeight& weight);

/// Whether a value that is stored can be exactly zero, in every group.
bool has_zero_level(const CompressedWeight& weight);

/// The number of indices that an N:M pattern stores in a row, and the bit width of each.
int64_t places_in_row(NmPattern pattern, int64_t columns);
int place_bits(NmPattern pattern);

/// One unpacked row, with an element for each column: a code in a byte, or a float.
struct Row {
  explicit Row(const CompressedWeight& weight);

  int64_t element_size;
  std::vector<uint8_t> elements;
  std::vector<uint8_t> kept;   ///< 1 where an element is stored.
  std::vector<uint8_t> zeros;  ///< For codes, each group's code of zero; 0 if there is none.

  std::vector<uint8_t> stored;  ///< The stored elements alone. It and `places` are scratch.
  std::vector<uint8_t> places;
};

/// Reads the rows of a weight, whatever its pattern. Threads may share it, each with its own `Row`.
class StoredRows {
 public:
  /// The pattern of `weight` must be valid; for `read`, all of it.
  explicit StoredRows(CompressedWeight weight);

  /// The bytes that `values` must have.
  int64_t value_bytes() const { return starts_.back(); }

  /// Returns the byte offset of each row in `values`, followed by the total size.
  const std::vector<int64_t>& starts() const { return starts_; }

  /// Sets `kept` alone.
  void read_kept(int64_t index, Row& row) const;

  /// Elements that are not stored read as zero, or as the code of zero.
  void read(int64_t index, Row& row) const;

 private:
  CompressedWeight weight_;
  int64_t columns_;
  uint8_t zero_code_ = 0;
  std::vector<int64_t> starts_;
};

/// The rows of a valid weight with values, as `StoredRows::read` gives them.
struct Elements {
  explicit Elements(const CompressedWeight& weight);

  at::Tensor values;  ///< [rows, columns]: a code in each byte, or floats.
  at::Tensor kept;    ///< True for each stored element.
};

}  // namespace torchsmash
