#include "torchsmash/weights/compressed_weight.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <numeric>

#include "kernels/cpu/panels.h"
#include "torchsmash/fail.h"
#include "torchsmash/weights/codes.h"
#include "torchsmash/weights/matrix.h"

namespace torchsmash {
namespace {

void check_geometry(const CompressedWeight& weight) {
  constexpr uint64_t kMostElements = uint64_t{1} << 48U;
  uint64_t elements = 1;
  for (const int64_t size : weight.shape) {
    if (size < 1 || c10::mul_overflows(elements, static_cast<uint64_t>(size), &elements) ||
        elements > kMostElements) {
      fail("{} is not a possible shape", weight.shape);
    }
  }
  if (weight.shape.size() < 2) fail("the shape {} has fewer than two axes", weight.shape);
  std::vector<int64_t> all(weight.shape.size());
  std::iota(all.begin(), all.end(), 0);
  if (!std::ranges::is_permutation(weight.axes, all)) {
    fail("the axes {} are not a permutation of {}", weight.axes, all);
  }
}

void check_part(std::string_view name, const at::Tensor& part, at::IntArrayRef shape,
                at::ArrayRef<at::ScalarType> types) {
  if (!part.defined()) fail("the {} are missing", name);
  if (!part.is_cpu()) fail("the {} are on {}, not on the CPU", name, part.device().str());
  if (std::ranges::find(types, part.scalar_type()) == types.end()) {
    fail("the {} have type {}, not {}", name, c10::toString(part.scalar_type()),
         c10::toString(types[0]));
  }
  if (part.sizes() != shape) {
    fail("the {} have shape {}, not {}", name, part.sizes().vec(), shape.vec());
  }
  if (part.is_floating_point() && !part.isfinite().all().item<bool>()) {
    fail("the {} hold NaN or infinity", name);
  }
}

/// Bit-packed rows as float32 [rows, count].
at::Tensor unpack_rows(const at::Tensor& packed, int bits, int64_t count) {
  const at::Tensor bytes = packed.contiguous();
  const at::Tensor codes = at::empty({bytes.size(0), count}, at::kByte);
  for (int64_t row = 0; row < bytes.size(0); ++row) {
    unpack_bits(bytes.const_data_ptr<uint8_t>() + row * bytes.size(1), bits,
                {codes.data_ptr<uint8_t>() + row * count, static_cast<size_t>(count)});
  }
  return codes.to(at::kFloat);
}

bool has_levels(const at::Tensor& codebook, const CodebookLevels& levels) {
  return codebook.equal(at::tensor(at::ArrayRef<float>(levels)));
}

}  // namespace

int64_t CompressedWeight::rows() const { return shape.at(axes.at(0)); }

int64_t CompressedWeight::columns() const { return c10::multiply_integers(shape) / rows(); }

int64_t CompressedWeight::bytes() const {
  int64_t total = 0;
  for (const at::Tensor* part : {&values, &scales, &zero_points, &offsets, &codebook}) {
    if (part->defined()) total += static_cast<int64_t>(part->nbytes());
  }
  return total;
}

std::string CompressedWeight::format() const {
  if (!scales.defined()) return values.scalar_type() == at::kHalf ? "f16" : "bf16";
  std::string name = fmt::format("int{}", bits);
  if (codebook.defined()) {
    name = has_levels(codebook, kNf4Levels)     ? "nf4"
           : has_levels(codebook, kIq4NlLevels) ? "iq4_nl"
                                                : "codebook";
  }
  name += fmt::format("-g{}", group_size);
  if (zero_points.defined()) name += "-zp";
  if (offsets.defined()) name += "-offset";
  if (scales.scalar_type() == at::kFloat) name += "-f32";
  return name == "int4-g32" ? "q4_0" : name == "int8-g32" ? "q8_0" : name;
}

void CompressedWeight::validate() const {
  check_geometry(*this);
  const auto grids = std::ranges::count_if(std::array{&zero_points, &offsets, &codebook},
                                           [](const at::Tensor* part) { return part->defined(); });
  if (bits == 16) {
    if (scales.defined() || grids > 0) fail("16-bit values take no scales or other parts");
    check_part("values", values, {rows(), columns()}, {at::kHalf, at::kBFloat16});
    return;
  }
  if (bits < 2 || bits > 8) fail("codes have 2 to 8 bits, not {}", bits);
  if (group_size < 1 || group_size > columns()) {
    fail("the group size is {}, but rows have {} columns", group_size, columns());
  }
  if (grids > 1) fail("zero points, offsets and a codebook exclude each other");
  const int64_t groups = kernels::divide_up(columns(), group_size);
  check_part("values", values, {rows(), packed_bytes(columns(), bits)}, at::kByte);
  check_part("scales", scales, {rows(), groups}, {at::kHalf, at::kFloat});
  if (zero_points.defined()) {
    check_part("zero points", zero_points, {rows(), packed_bytes(groups, bits)}, at::kByte);
  }
  if (offsets.defined()) check_part("offsets", offsets, {rows(), groups}, scales.scalar_type());
  if (codebook.defined()) {
    if (bits != 4) fail("a codebook needs 4-bit codes, not {}-bit ones", bits);
    check_part("codebook's levels", codebook, {16}, at::kFloat);
  }
}

at::Tensor CompressedWeight::dequantize() const {
  validate();
  if (bits == 16) return from_matrix(values.to(at::kFloat).contiguous(), shape, axes).contiguous();
  const at::Tensor group_of_column = at::arange(columns()).div(group_size, "floor");
  const auto by_column = [&](const at::Tensor& by_group) {
    return by_group.to(at::kFloat).index_select(1, group_of_column);
  };
  at::Tensor matrix = unpack_rows(values, bits, columns());
  if (codebook.defined()) {
    matrix = codebook.take(matrix.to(at::kLong));
  } else if (zero_points.defined()) {
    matrix -= by_column(unpack_rows(zero_points, bits, scales.size(1)));
  } else if (!offsets.defined()) {
    matrix -= 1 << (bits - 1);
  }
  matrix *= by_column(scales);
  if (offsets.defined()) matrix += by_column(offsets);
  return from_matrix(matrix, shape, axes).contiguous();
}

}  // namespace torchsmash
