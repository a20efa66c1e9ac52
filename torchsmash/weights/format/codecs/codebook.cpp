// scale * codebook[code]
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/codes.h"

namespace torchsmash {
namespace {

void validate_codebook(const CompressedWeight& weight) {
  if (weight.bits != 4) fail("a codebook needs 4-bit codes, not {}-bit ones", weight.bits);
  check_part("codebook's levels", weight.codebook, {16}, at::kFloat);
}

std::string name_codebook(const CompressedWeight& weight, const std::string& group) {
  const auto is = [&](const CodebookLevels& levels) {
    return weight.codebook.equal(at::tensor(at::ArrayRef<float>(levels)));
  };
  return (is(kNf4Levels) ? "nf4" : is(kIq4NlLevels) ? "iq4_nl" : "codebook") + group;
}

void decode_codebook(const CompressedWeight& rows, const at::Tensor& codes) {
  codes.copy_(rows.codebook.take(codes.to(at::kLong))).mul_(by_column(rows, rows.scales));
}

void emit_codebook(const CompressedWeight& /*weight*/, DecoderSource& source) {
  source.line("w = {}.to({}).take(w.to({}))", source.part("codebook"), DecoderSource::kFloat,
              DecoderSource::kLong);
  source.apply_by_group("mul_", "scales");
}

}  // namespace

Codec codebook_codec() {
  return {.name = "codebook",
          .part = &CompressedWeight::codebook,
          .levels = kernels::Levels::kTable,
          .table = [](const CompressedWeight& weight) { return weight.codebook; },
          .validate = validate_codebook,
          .format = name_codebook,
          .decode = decode_codebook,
          .emit = emit_codebook};
}

}  // namespace torchsmash
