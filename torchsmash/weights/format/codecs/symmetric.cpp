// scale * (code - 2^(bits - 1))

#include "torchsmash/weights/format/codec.h"

namespace torchsmash {
namespace {

std::string name_symmetric(const CompressedWeight& weight, const std::string& group) {
  return fmt::format("int{}{}", weight.bits, group);
}

void decode_symmetric(const CompressedWeight& rows, const at::Tensor& codes) {
  codes.sub_(1 << (rows.bits - 1)).mul_(by_column(rows, rows.scales));
}

void emit_symmetric(const CompressedWeight& weight, DecoderSource& source) {
  source.line("w = w.sub_({})", 1 << (weight.bits - 1));
  source.apply_by_group("mul_", "scales");
}

}  // namespace

Codec symmetric_codec() {
  return {.name = "symmetric",
          .levels = kernels::Levels::kCentered,
          .format = name_symmetric,
          .decode = decode_symmetric,
          .emit = emit_symmetric};
}

}  // namespace torchsmash
