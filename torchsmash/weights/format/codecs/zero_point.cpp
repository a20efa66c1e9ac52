// scale * (code - zero point)

#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/codes.h"

namespace torchsmash {
namespace {

void validate_zero_point(const CompressedWeight& weight) {
  check_part("zero points", weight.zero_points,
             {weight.rows(), packed_bytes(weight.scales.size(1), weight.bits)}, at::kByte);
}

std::string name_zero_point(const CompressedWeight& weight, const std::string& group) {
  return fmt::format("int{}{}-zp", weight.bits, group);
}

void decode_zero_point(const CompressedWeight& rows, const at::Tensor& codes) {
  const at::Tensor zeros = unpack_rows(rows.zero_points, rows.bits, rows.scales.size(1));
  codes.sub_(by_column(rows, zeros)).mul_(by_column(rows, rows.scales));
}

void emit_zero_point(const CompressedWeight& weight, DecoderSource& source) {
  source.unpack("zeros", source.part("zero_points"), weight.bits, weight.scales.size(1));
  source.line("w = w.sub_(zeros.unsqueeze(2))");
  source.apply_by_group("mul_", "scales");
}

}  // namespace

Codec zero_point_codec() {
  return {.name = "zero_point",
          .part = &CompressedWeight::zero_points,
          .levels = kernels::Levels::kZeroPoint,
          .validate = validate_zero_point,
          .format = name_zero_point,
          .decode = decode_zero_point,
          .emit = emit_zero_point};
}

}  // namespace torchsmash
