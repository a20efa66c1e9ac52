// scale * code + offset

#include "torchsmash/weights/format/codec.h"

namespace torchsmash {
namespace {

void validate_offset(const CompressedWeight& weight) {
  check_part("offsets", weight.offsets, weight.scales.sizes(), weight.scales.scalar_type());
}

std::string name_offset(const CompressedWeight& weight, const std::string& group) {
  return fmt::format("int{}{}-offset", weight.bits, group);
}

void decode_offset(const CompressedWeight& rows, const at::Tensor& codes) {
  codes.mul_(by_column(rows, rows.scales)).add_(by_column(rows, rows.offsets));
}

void emit_offset(const CompressedWeight& /*weight*/, DecoderSource& source) {
  source.apply_by_group("mul_", "scales");
  source.apply_by_group("add_", "offsets");
}

}  // namespace

Codec offset_codec() {
  return {.name = "offset",
          .part = &CompressedWeight::offsets,
          .levels = kernels::Levels::kOffset,
          .validate = validate_offset,
          .format = name_offset,
          .decode = decode_offset,
          .emit = emit_offset};
}

}  // namespace torchsmash
