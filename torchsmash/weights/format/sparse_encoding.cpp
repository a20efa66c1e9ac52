#include "torchsmash/weights/format/sparse_encoding.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash {
namespace {

using Kind = Encoding::Kind;

/// The pattern with runs of `run` that holds the kept elements, if there is one. Where a stored
/// value cannot be zero, only padding may fill up a run.
std::optional<NmPattern> fit_pattern(const at::Tensor& kept, int64_t columns, int run,
                                     bool can_fill) {
  int most = 1;
  int least = run;
  for (int64_t row = 0; row < kept.size(0); ++row) {
    const auto* bytes = row_of<uint8_t>(kept, row);
    for (int64_t first = 0; first < columns; first += run) {
      const int length = static_cast<int>(std::min<int64_t>(run, columns - first));
      unsigned bits = bytes[first / 8] >> (first % 8);
      if (length > 8) bits |= unsigned{bytes[first / 8 + 1]} << 8U;
      const int count = std::popcount(bits & ((1U << length) - 1));
      most = std::max(most, count);
      least = std::min(least, count + run - length);
    }
    if (most == run || (!can_fill && least < most)) return std::nullopt;
  }
  return NmPattern{most, run};
}

/// Clears `row.kept` where the element stands for zero.
void drop_zeros(const CompressedWeight& weight, Row& row) {
  const auto columns = std::ssize(row.kept);
  uint8_t* const kept = row.kept.data();
  const uint8_t* const elements = row.elements.data();
  if (!has_codes(weight)) {
    for (int64_t column = 0; column < columns; ++column) {
      const uint8_t* element = elements + column * row.element_size;
      kept[column] &=
          std::any_of(element, element + row.element_size, [](uint8_t byte) { return byte != 0; });
    }
    return;
  }
  int64_t column = 0;
  for (const uint8_t zero : row.zeros) {
    for (const int64_t end = std::min(column + weight.group_size, columns); column < end;
         ++column) {
      kept[column] &= elements[column] != zero;
    }
  }
}

/// Sets `row.places`, and fills up each run with padding or else with its first free elements.
void choose_places(const CompressedWeight& weight, NmPattern pattern, Row& row) {
  const auto columns = std::ssize(row.kept);
  row.places.clear();
  for (int64_t first = 0; first < columns; first += pattern.run) {
    const auto run =
        std::span(row.kept).subspan(first, std::min<int64_t>(pattern.run, columns - first));
    const int64_t free = pattern.kept - std::ranges::count(run, 1);
    TORCH_INTERNAL_ASSERT(free >= 0);
    const int64_t padding = std::min(free, pattern.run - std::ssize(run));
    int64_t fillers = free - padding;
    for (int64_t place = 0; place < std::ssize(run); ++place) {
      if (run[place] == 0 && fillers > 0) {
        --fillers;
        run[place] = 1;
        const int64_t column = first + place;
        const uint8_t zero = has_codes(weight) ? row.zeros[column / weight.group_size] : 0;
        std::memset(&row.elements[column * row.element_size], zero, row.element_size);
      }
      if (run[place] == 1) row.places.push_back(place);
    }
    for (int64_t i = 0; i < padding; ++i) row.places.push_back(run.size() + i);
  }
}

/// The kept elements and then zeros, `count` in all, as they are stored.
std::vector<uint8_t> squeeze(const CompressedWeight& weight, Row& row, int64_t count) {
  row.stored.assign((count + 1) * row.element_size, 0);
  uint8_t* to = row.stored.data();
  const uint8_t* from = row.elements.data();
  if (!has_codes(weight)) {
    for (const uint8_t kept : row.kept) {
      if (kept == 1) to = std::copy_n(from, row.element_size, to);
      from += row.element_size;
    }
    return {row.stored.begin(), row.stored.begin() + count * row.element_size};
  }
  for (const uint8_t kept : row.kept) {
    *to = *from++ & -kept;  // Without a branch, which would be mispredicted.
    to += kept;
  }
  std::vector<uint8_t> packed(packed_bytes(count, weight.bits));
  pack_bits(std::span(row.stored).first(count), weight.bits, packed.data());
  return packed;
}

}  // namespace

Encoding encoding_of(const CompressedWeight& weight) {
  if (weight.positions.defined()) return {Kind::kNm, weight.pattern};
  return {weight.bitmask.defined() ? Kind::kBitmask : Kind::kDense};
}

Encoding smallest_encoding(const CompressedWeight& sample, const at::Tensor& kept, Zeros zeros) {
  const int64_t rows = kept.size(0);
  const int64_t columns = sample.columns();
  int64_t count = 0;
  int64_t bytes = kept.numel();
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t in_row = count_bits(row_of<uint8_t>(kept, row), columns);
    count += in_row;
    bytes += packed_bytes(in_row, sample.bits);
  }
  if (count == rows * columns) return {};
  Encoding best{Kind::kBitmask};
  const bool has_zero = has_zero_level(sample);
  for (const int run : {16, 8, 2, 4}) {  // The last wins a tie, and GPUs run 2:4.
    const std::optional<NmPattern> pattern = fit_pattern(kept, columns, run, has_zero);
    if (!pattern) continue;
    const int64_t places = places_in_row(*pattern, columns);
    const int64_t row_bytes =
        packed_bytes(places, place_bits(*pattern)) + packed_bytes(places, sample.bits);
    if (rows * row_bytes > bytes) continue;
    bytes = rows * row_bytes;
    best = {Kind::kNm, *pattern};
  }
  const bool may_be_dense = has_zero || zeros == Zeros::kIncidental;
  return may_be_dense && rows * packed_bytes(columns, sample.bits) <= bytes ? Encoding{} : best;
}

CompressedWeight encode(CompressedWeight weight, const at::Tensor& kept, const Encoding& encoding) {
  if (encoding.kind == Kind::kDense) return weight;
  const int64_t rows = weight.rows();
  const int64_t columns = weight.columns();
  const bool is_nm = encoding.kind == Kind::kNm;
  const int64_t places = is_nm ? places_in_row(encoding.pattern, columns) : columns;
  const int bits = is_nm ? place_bits(encoding.pattern) : 1;
  const at::Tensor pattern = at::empty({rows, packed_bytes(places, bits)}, at::kByte);
  const StoredRows dense(weight);
  const bool has_zero = has_zero_level(weight);
  std::vector<std::vector<uint8_t>> values(rows);
  for_rows(rows, columns, [&](int64_t index, int64_t end) {
    for (Row row(weight); index < end; ++index) {
      dense.read(index, row);
      unpack_bits(row_of<uint8_t>(kept, index), 1, row.kept);
      if (has_zero) drop_zeros(weight, row);
      if (is_nm) choose_places(weight, encoding.pattern, row);
      pack_bits(is_nm ? row.places : row.kept, bits, row_of<uint8_t>(pattern, index));
      values[index] = squeeze(weight, row, is_nm ? places : std::ranges::count(row.kept, 1));
    }
  });
  int64_t bytes = 0;
  for (const auto& row : values) bytes += std::ssize(row);
  weight.values = at::empty({bytes / weight.values.element_size()}, weight.values.options());
  auto* to = static_cast<uint8_t*>(weight.values.data_ptr());
  for (const auto& row : values) to = std::ranges::copy(row, to).out;
  (is_nm ? weight.positions : weight.bitmask) = pattern;
  weight.pattern = encoding.pattern;
  return weight;
}

CompressedWeight float_weight(const at::Tensor& matrix) {
  const at::Tensor values = matrix.element_size() == 2 ? matrix : matrix.to(at::kFloat);
  return {.shape = matrix.sizes().vec(),
          .axes = {0, 1},
          .values = values,
          .bits = static_cast<int>(8 * values.element_size())};
}

std::optional<CompressedWeight> sparse_form(const at::Tensor& tensor) {
  // More than the second tensor and the entry in the manifest add to a file's header.
  constexpr int64_t kMinSaving = 512;
  const at::ScalarType type = tensor.scalar_type();
  if (tensor.dim() < 2 || tensor.layout() != at::kStrided ||
      (type != at::kFloat && type != at::kHalf && type != at::kBFloat16)) {
    return std::nullopt;
  }
  const int64_t zeros = tensor.numel() - tensor.count_nonzero().item<int64_t>();
  if (zeros * tensor.element_size() < tensor.numel() / 8 + kMinSaving) return std::nullopt;
  if (!tensor.isfinite().all().item<bool>()) return std::nullopt;
  const std::vector<int64_t> axes = matrix_axes(tensor.dim(), 0);
  CompressedWeight weight = float_weight(to_matrix(tensor.cpu(), axes));
  weight.shape = tensor.sizes().vec();
  weight.axes = axes;
  const at::Tensor kept = to_bitmask(weight.values.ne(0));
  weight = encode(weight, kept, smallest_encoding(weight, kept, Zeros::kIncidental));
  if (std::cmp_greater(weight.bytes() + kMinSaving, tensor.nbytes())) return std::nullopt;
  return weight;
}

int64_t count_holes(const CompressedWeight& weight) {
  const StoredRows rows(weight);
  Row row(weight);
  int64_t holes = 0;
  for (int64_t index = 0; index < weight.rows(); ++index) {
    rows.read_kept(index, row);
    holes += std::ranges::count(row.kept, 0);
  }
  return holes;
}

}  // namespace torchsmash
