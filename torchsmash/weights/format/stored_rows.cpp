#include "torchsmash/weights/format/stored_rows.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "kernels/cpu/panels.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {

bool has_zero_level(const CompressedWeight& weight) {
  if (const at::Tensor table = level_table(weight); table.defined())
    return table.eq(0).any().item<bool>();
  return !weight.offsets.defined() && !weight.codebook.defined();
}

int64_t places_in_row(NmPattern pattern, int64_t columns) {
  return kernels::divide_up(columns, pattern.run) * pattern.kept;
}

int place_bits(NmPattern pattern) { return std::countr_zero(static_cast<unsigned>(pattern.run)); }

Row::Row(const CompressedWeight& weight)
    : element_size(has_codes(weight) ? 1 : weight.bits / 8),
      elements(weight.columns() * element_size),
      kept(weight.columns(), 1),
      zeros(has_codes(weight) ? weight.scales.size(1) : 0) {}

Elements::Elements(const CompressedWeight& weight)
    : values(at::empty({weight.rows(), weight.columns()}, weight.values.options())),
      kept(at::empty(values.sizes(), at::kBool)) {
  const StoredRows stored(weight);
  for_rows(weight.rows(), weight.columns(), [&](int64_t index, int64_t end) {
    for (Row row(weight); index < end; ++index) {
      stored.read(index, row);
      std::ranges::copy(row.elements, row_of<uint8_t>(values, index));
      std::ranges::copy(row.kept, row_of<uint8_t>(kept, index));
    }
  });
}

StoredRows::StoredRows(CompressedWeight weight)
    : weight_(std::move(weight)), columns_(weight_.columns()), starts_(weight_.rows() + 1) {
  for (at::Tensor* part :
       {&weight_.values, &weight_.zero_points, &weight_.bitmask, &weight_.positions}) {
    if (part->defined()) *part = part->contiguous();
  }
  if (const at::Tensor table = level_table(weight_); table.defined()) {
    zero_code_ = table.abs().argmin().item<uint8_t>();
  } else if (has_codes(weight_) && !weight_.offsets.defined()) {
    zero_code_ = 1 << (weight_.bits - 1);
  }
  int64_t count = weight_.positions.defined() ? places_in_row(weight_.pattern, columns_) : columns_;
  for (int64_t row = 0; row + 1 < std::ssize(starts_); ++row) {
    if (weight_.bitmask.defined())
      count = count_bits(row_of<uint8_t>(weight_.bitmask, row), columns_);
    starts_[row + 1] = starts_[row] + packed_bytes(count, weight_.bits);
  }
}

void StoredRows::read_kept(int64_t index, Row& row) const {
  if (weight_.bitmask.defined()) unpack_bits(row_of<uint8_t>(weight_.bitmask, index), 1, row.kept);
  if (!weight_.positions.defined()) return;
  const NmPattern pattern = weight_.pattern;
  row.places.resize(places_in_row(pattern, columns_));
  unpack_bits(row_of<uint8_t>(weight_.positions, index), place_bits(pattern), row.places);
  std::ranges::fill(row.kept, 0);
  const uint8_t* place = row.places.data();
  for (int64_t first = 0; first < columns_; first += pattern.run) {
    for (int i = 0; i < pattern.kept; ++i, ++place) {
      if (first + *place < columns_) row.kept[first + *place] = 1;
    }
  }
}

void StoredRows::read(int64_t index, Row& row) const {
  read_kept(index, row);
  if (weight_.zero_points.defined()) {
    unpack_bits(row_of<uint8_t>(weight_.zero_points, index), weight_.bits, row.zeros);
  } else {
    std::ranges::fill(row.zeros, zero_code_);
  }
  const auto* from = static_cast<const uint8_t*>(weight_.values.const_data_ptr()) + starts_[index];
  if (!is_sparse(weight_)) {
    if (has_codes(weight_)) {
      unpack_bits(from, weight_.bits, row.elements);
    } else {
      std::memcpy(row.elements.data(), from, row.elements.size());
    }
    return;
  }
  // Padding comes last in a row, so the elements before it are in the order of the kept columns.
  if (!has_codes(weight_)) {
    std::ranges::fill(row.elements, 0);
    for (int64_t column = 0; column < columns_; ++column) {
      if (row.kept[column] == 0) continue;
      std::memcpy(&row.elements[column * row.element_size], from, row.element_size);
      from += row.element_size;
    }
    return;
  }
  // One spare element lets the loop read without a branch, which would be mispredicted.
  const int64_t count = std::ranges::count(row.kept, 1);
  row.stored.resize(count + 1);
  unpack_bits(from, weight_.bits, std::span(row.stored).first(count));
  const uint8_t* code = row.stored.data();
  const uint8_t* const kept = row.kept.data();
  uint8_t* const elements = row.elements.data();
  int64_t column = 0;
  for (const uint8_t zero : row.zeros) {
    for (const int64_t end = std::min(column + weight_.group_size, columns_); column < end;
         ++column) {
      elements[column] = zero ^ ((zero ^ *code) & -kept[column]);
      code += kept[column];
    }
  }
}

}  // namespace torchsmash
