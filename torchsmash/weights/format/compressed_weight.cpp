#include "torchsmash/weights/format/compressed_weight.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/cpu/panels.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/input_transform.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash {
namespace {

void check_positions(const CompressedWeight& weight) {
  const auto [kept, run] = weight.pattern;
  if ((run != 2 && run != 4 && run != 8 && run != 16) || kept < 1 || kept >= run) {
    fail("{}:{} is no pattern that can be stored", kept, run);
  }
  const int64_t places = places_in_row(weight.pattern, weight.columns());
  const int bits = place_bits(weight.pattern);
  check_part("positions", weight.positions, {weight.rows(), packed_bytes(places, bits)}, at::kByte);
  const at::Tensor runs = unpack_rows(weight.positions, bits, places).view({-1, kept});
  if (!runs.slice(1, 1).gt(runs.slice(1, 0, kept - 1)).all().item<bool>()) {
    fail("the positions do not rise within each run");
  }
}

void check_pattern(const CompressedWeight& weight) {
  if (weight.positions.defined() || weight.pattern != NmPattern{}) {
    if (weight.bitmask.defined()) fail("a bitmask and an N:M pattern exclude each other");
    check_positions(weight);
  } else if (weight.bitmask.defined()) {
    check_part("bitmask's bytes", weight.bitmask,
               {weight.rows(), packed_bytes(weight.columns(), 1)}, at::kByte);
  }
}

void check_values(const CompressedWeight& weight, at::ArrayRef<at::ScalarType> types) {
  check_pattern(weight);
  const auto size = static_cast<int64_t>(c10::elementSize(types[0]));
  if (is_sparse(weight)) {
    check_part("values", weight.values, {StoredRows(weight).value_bytes() / size}, types);
  } else {
    check_part("values", weight.values,
               {weight.rows(), packed_bytes(weight.columns(), weight.bits) / size}, types);
  }
}

void check_transform_and_bias(const CompressedWeight& weight) {
  const int64_t channels = weight.shape[weight.axes.back()];
  if (const at::Tensor& thresholds = weight.input_thresholds; thresholds.defined()) {
    // The input of a grouped convolution has several times the weight's channels.
    const int64_t count = thresholds.numel();
    const bool fits = count == 1 || (count > 0 && count % channels == 0);
    check_part("input thresholds", thresholds, {fits ? count : channels}, at::kFloat);
  }
  if (weight.input_scales.defined()) {
    check_part("input scales", weight.input_scales, {channels}, at::kHalf);
    if (weight.input_scales.eq(0).any().item<bool>()) fail("an input scale is zero");
  }
  if (const int64_t block = weight.rotation; block != 0) {
    if (block < 2 || !std::has_single_bit(static_cast<uint64_t>(block)) || channels % block != 0)
      fail("the rotation {} is no power of two that divides {} channels", block, channels);
  }
  if (const auto [bits, step, zero, serves_skips] = weight.input_range;
      weight.input_range != InputRange{}) {
    if (bits < 2 || bits > 8 || !std::isnormal(step) || step < 0 || zero < 0 || zero >= 1 << bits)
      fail("{} bits, the step {} and the zero point {} make no input range", bits, step, zero);
  }
  if (weight.output_bias.defined())
    check_part("output biases", weight.output_bias, {weight.rows()}, at::kFloat);
}

void check_factors(const CompressedWeight& weight) {
  const at::Tensor& up = weight.low_rank_up;
  if (has_values(weight) && !up.defined() && !weight.low_rank_down.defined()) return;
  const int64_t rank = up.defined() && up.dim() == 2 ? std::max<int64_t>(up.size(1), 1) : 1;
  check_part("upper factor's values", up, {weight.rows(), rank}, at::kHalf);
  check_part("lower factor's values", weight.low_rank_down, {rank, weight.columns()}, at::kHalf);
}

at::Tensor decode(const CompressedWeight& weight, const at::Tensor& codes) {
  // Scales for every element of a large embedding would double the memory that this takes.
  const int64_t rows_at_once =
      kernels::round_up(kernels::divide_up(1 << 20, weight.columns()), kernels::kTrellisRows);
  at::Tensor matrix = codes.to(at::kFloat);
  for (int64_t first = 0; first < weight.rows(); first += rows_at_once) {
    CompressedWeight rows = weight;
    for (at::Tensor* part : {&rows.scales, &rows.zero_points, &rows.offsets}) {
      if (part->defined()) *part = part->slice(0, first, first + rows_at_once);
    }
    codec_of(weight).decode(rows, matrix.slice(0, first, first + rows_at_once));
  }
  return matrix;
}

/// Dequantizes the matrix, without the low-rank factors.
at::Tensor own_matrix(const CompressedWeight& weight) {
  const Elements elements(weight);
  at::Tensor matrix =
      has_codes(weight) ? decode(weight, elements.values) : elements.values.to(at::kFloat);
  if (is_sparse(weight)) matrix.masked_fill_(elements.kept.logical_not(), 0);
  return matrix;
}

std::string value_format(const CompressedWeight& weight) {
  if (!weight.scales.defined()) {
    return weight.bits == 32 ? "f32" : weight.values.scalar_type() == at::kHalf ? "f16" : "bf16";
  }
  // A row that is shorter than ggml's group is one short group of that format.
  const bool is_short = weight.group_size == weight.columns() && weight.group_size < 32;
  std::string name =
      codec_of(weight).format(weight, fmt::format("-g{}", is_short ? 32 : weight.group_size));
  if (weight.scales.scalar_type() == at::kFloat) name += "-f32";
  return name == "int4-g32" ? "q4_0" : name == "int8-g32" ? "q8_0" : name;
}

}  // namespace

at::Tensor product_of_factors(const CompressedWeight& weight) {
  return weight.low_rank_up.to(at::kFloat).mm(weight.low_rank_down.to(at::kFloat));
}

int64_t CompressedWeight::rows() const { return shape.at(axes.at(0)); }

int64_t CompressedWeight::columns() const { return c10::multiply_integers(shape) / rows(); }

int64_t CompressedWeight::bytes() const {
  int64_t total = 0;
  for (const at::Tensor* part :
       {&values, &scales, &zero_points, &offsets, &codebook, &bitmask, &positions,
        &input_thresholds, &input_scales, &output_bias, &low_rank_up, &low_rank_down}) {
    if (part->defined()) total += static_cast<int64_t>(part->nbytes());
  }
  return total;
}

std::string CompressedWeight::format() const {
  std::string name = has_values(*this) ? value_format(*this) : "";
  if (positions.defined()) name += fmt::format("+{}:{}", pattern.kept, pattern.run);
  if (bitmask.defined()) name += "+bitmask";
  if (has_factors(*this))
    name += fmt::format("{}rank{}", name.empty() ? "" : "+", low_rank_up.size(1));
  if (input_thresholds.defined()) name += "+threshold";
  if (rotation > 0) {
    name += fmt::format("+h{}", rotation);
  } else if (input_scales.defined()) {
    name += "+scaled";
  }
  if (input_range.bits > 0) name += fmt::format("+a{}", input_range.bits);
  if (input_range.serves_skips) name += "+skips";
  return name;
}

void check_shape(const std::vector<int64_t>& shape, const std::vector<int64_t>& axes) {
  constexpr uint64_t kMaxElements = uint64_t{1} << 48U;
  if (std::ssize(shape) > kMaxAxes) fail("the shape has more than {} axes", kMaxAxes);
  uint64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 1 || c10::mul_overflows(elements, static_cast<uint64_t>(size), &elements) ||
        elements > kMaxElements) {
      fail("{} is not a possible shape", shape);
    }
  }
  if (shape.size() < 2) fail("the shape {} has fewer than two axes", shape);
  std::vector<int64_t> all(shape.size());
  std::iota(all.begin(), all.end(), 0);
  if (!std::ranges::is_permutation(axes, all))
    fail("the axes {} are not a permutation of {}", axes, all);
}

void CompressedWeight::validate() const {
  check_shape(shape, axes);
  check_transform_and_bias(*this);
  check_factors(*this);
  const auto grids = std::ranges::count_if(std::array{&zero_points, &offsets, &codebook},
                                           [](const at::Tensor* part) { return part->defined(); });
  if (!codec.empty() && !has_codes(*this)) fail("only integer codes have a codec");
  if (bits == 0) {
    if (values.defined() || scales.defined() || grids > 0 || is_sparse(*this))
      fail("a weight of 0 bits has no values, scales or pattern");
    return;
  }
  if (bits == 16 || bits == 32) {
    if (scales.defined() || grids > 0) fail("{}-bit values take no scales or other parts", bits);
    check_values(*this,
                 bits == 16 ? std::vector{at::kHalf, at::kBFloat16} : std::vector{at::kFloat});
    return;
  }
  if (bits < 2 || bits > 8) fail("codes have 2 to 8 bits, not {}", bits);
  if (group_size < 1 || group_size > columns()) {
    fail("the group size is {}, but rows have {} columns", group_size, columns());
  }
  if (grids > 1) fail("zero points, offsets and a codebook exclude each other");
  check_part("scales", scales, {rows(), kernels::divide_up(columns(), group_size)},
             {at::kHalf, at::kFloat});
  const Codec& own = codec_of(*this);
  if (grids > 0 && (own.part == nullptr || !(this->*own.part).defined()))
    fail("it has a part that the codec {:?} does not take", own.name);
  if (own.validate != nullptr) own.validate(*this);
  check_values(*this, at::kByte);
}

at::Tensor CompressedWeight::dequantize() const {
  validate();
  at::Tensor matrix = has_values(*this) ? own_matrix(*this) : at::zeros({rows(), columns()});
  if (has_factors(*this)) matrix += product_of_factors(*this);
  return from_matrix(InputTransform::of(*this).fold(matrix), shape, axes).contiguous();
}

}  // namespace torchsmash
