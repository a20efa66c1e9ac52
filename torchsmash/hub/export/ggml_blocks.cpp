#include "torchsmash/hub/export/ggml_blocks.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash::hub {
namespace {

constexpr int64_t kBlock = 32;
constexpr GgmlType kQ4 = {"Q4_0", 2, 2, kBlock, 18};
constexpr GgmlType kQ4Offset = {"Q4_1", 3, 3, kBlock, 20};
constexpr GgmlType kQ5 = {"Q5_0", 6, 8, kBlock, 22};
constexpr GgmlType kQ5Offset = {"Q5_1", 7, 9, kBlock, 24};
constexpr GgmlType kQ8 = {"Q8_0", 8, 7, kBlock, 34};
constexpr GgmlType kIq4 = {"IQ4_NL", 20, 25, kBlock, 18};

/// Expands a per-group tensor [rows, groups] to [rows, blocks, 1].
at::Tensor by_block(const CompressedWeight& weight, const at::Tensor& part) {
  const at::Tensor groups =
      (at::arange(weight.columns() / kBlock) * kBlock).div(weight.group_size, "floor");
  return part.index_select(1, groups).unsqueeze(2);
}

}  // namespace

GgmlType ggml_type_of(at::ScalarType type) {
  if (type == at::kHalf) return {"F16", 1, 1, 1, 2};
  return type == at::kBFloat16 ? GgmlType{"BF16", 30, 32, 1, 2} : GgmlType{"F32", 0, 0, 1, 4};
}

std::variant<GgmlType, std::string> ggml_type_of(const CompressedWeight& weight) {
  if (weight.columns() % kBlock != 0)
    return fmt::format("its blocks of 32 do not divide {} inputs; exclude the layer",
                       weight.columns());
  if (weight.group_size % kBlock != 0) return "its groups are multiples of 32";
  if (weight.scales.scalar_type() != at::kHalf) return "its scales are f16";
  if (weight.codebook.defined()) {
    if (weight.codebook.equal(at::tensor(at::ArrayRef<float>(kIq4NlLevels)))) return kIq4;
    return "its only codebook is iq4_nl";
  }
  if (weight.offsets.defined()) {
    if (weight.bits > 5) return "its offsets go with at most 5 bits or head_bits";
    return weight.bits == 5 ? kQ5Offset : kQ4Offset;
  }
  // Subtracting the zero point from a code takes one more bit.
  const int bits = weight.bits + (weight.zero_points.defined() ? 1 : 0);
  if (bits > 8) return "its zero points go with at most 7 bits or head_bits";
  return bits <= 4 ? kQ4 : bits == 5 ? kQ5 : kQ8;
}

at::Tensor to_ggml_blocks(const CompressedWeight& weight, const GgmlType& type) {
  const bool has_five_bits = type.id == kQ5.id || type.id == kQ5Offset.id;
  at::Tensor codes = Elements(weight).values.view({weight.rows(), -1, kBlock});
  std::vector<at::Tensor> fields = {by_block(weight, weight.scales).view(at::kByte)};
  if (weight.offsets.defined()) {
    fields.push_back(by_block(weight, weight.offsets).view(at::kByte));
  } else if (!weight.codebook.defined()) {
    // Bytes wrap around, which for Q8_0 gives the two's complement that it wants.
    codes = weight.zero_points.defined()
                ? codes - by_block(weight, unpack_rows(weight.zero_points, weight.bits,
                                                       weight.scales.size(1)))
                : codes - (1 << (weight.bits - 1));
    if (type.id != kQ8.id) codes += has_five_bits ? 16 : 8;
  }
  if (has_five_bits)
    fields.push_back(to_bitmask(codes.ge(16).flatten(0, 1)).view({weight.rows(), -1, 4}));
  if (type.id != kQ8.id)  // A byte holds the elements j and j + 16.
    codes = codes.slice(2, 0, kBlock / 2).bitwise_and(15) +
            codes.slice(2, kBlock / 2).bitwise_and(15) * 16;
  fields.push_back(codes);
  return at::cat(fields, 2).flatten(1);
}

}  // namespace torchsmash::hub
