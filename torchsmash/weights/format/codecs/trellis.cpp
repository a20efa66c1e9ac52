// scale * (codebook[0][code ^ an earlier code] + codebook[1][the previous code]), down a column
#include "torchsmash/weights/format/trellis.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash {
namespace {

using kernels::kTrellisRows;

void validate_trellis(const CompressedWeight& weight) {
  check_trellis_bits(weight.bits);
  if (is_sparse(weight)) fail("trellis codes cannot be sparse");
  const at::Tensor& tables = weight.codebook;
  check_part("codebook's levels", tables, {2, kernels::trellis_entries(weight.bits)}, at::kFloat);
  const int center = kernels::trellis_center(weight.bits);
  if (!tables.equal(tables.round().clamp(INT8_MIN, INT8_MAX)) ||
      tables.amin(1).sum().item<float>() < static_cast<float>(-center) ||
      tables.amax(1).sum().item<float>() >= static_cast<float>(center))
    fail("the trellis's levels must be whole numbers from {} to {}", -center, center - 1);
}

std::string name_trellis(const CompressedWeight& weight, const std::string& group) {
  return fmt::format("trellis{}{}", weight.bits, group);
}

void decode_trellis(const CompressedWeight& rows, const at::Tensor& codes) {
  to_trellis_levels(rows, codes);
  codes.mul_(by_column(rows, rows.scales));
}

void emit_trellis(const CompressedWeight& weight, DecoderSource& source) {
  source.line("own = w.to({})", DecoderSource::kLong);
  source.line("row = torch.arange({}, device=v.device).remainder({}).reshape([-1, 1, 1])",
              weight.rows(), kTrellisRows);
  const auto above = [&](int lag) {
    return fmt::format(
        "torch.constant_pad_nd(own, [0, 0, 0, 0, {0}, 0]).narrow(0, 0, {1}) * torch.ge(row, {0})",
        lag, weight.rows());
  };
  source.line("mixed = torch.bitwise_xor(own, {})", above(kernels::trellis_lag(weight.bits)));
  source.line("tables = {}.to({})", source.part("codebook"), DecoderSource::kFloat);
  source.line("w = tables.take(torch.bitwise_and(mixed, 15))");
  source.line("w = w + tables.take(torch.bitwise_and({}, 15) + {})", above(1),
              kernels::trellis_entries(weight.bits));
  if (weight.bits == 5) source.line("w = w - (w * 2 + 1) * torch.ge(mixed, 16)");
  source.apply_by_group("mul_", "scales");
}

}  // namespace

void check_trellis_bits(int64_t bits) {
  if (bits > kMaxTrellisBits)
    fail("trellis codes have 2 to {} bits, not {}", kMaxTrellisBits, bits);
}

kernels::Trellis trellis_of(const at::Tensor& codebook) {
  const at::Tensor tables = codebook.to(at::kChar).contiguous();
  kernels::Trellis trellis;
  std::copy_n(row_of<int8_t>(tables, 0), tables.size(1), trellis.mixed.begin());
  std::copy_n(row_of<int8_t>(tables, 1), tables.size(1), trellis.previous.begin());
  return trellis;
}

at::Tensor codebook_of(const kernels::Trellis& trellis, int bits) {
  at::Tensor tables = at::empty({2, kernels::trellis_entries(bits)}, at::kFloat);
  std::copy_n(trellis.mixed.begin(), tables.size(1), row_of<float>(tables, 0));
  std::copy_n(trellis.previous.begin(), tables.size(1), row_of<float>(tables, 1));
  return tables;
}

void to_trellis_levels(const CompressedWeight& weight, const at::Tensor& codes) {
  const kernels::Trellis trellis = trellis_of(weight.codebook);
  const int64_t columns = codes.size(1);
  const std::vector<float> zeros(columns);
  const int64_t runs = kernels::divide_up(codes.size(0), kTrellisRows);
  for_rows(runs, kTrellisRows * columns, [&](int64_t first_run, int64_t end_run) {
    // From the last row up, so that the rows above still hold codes.
    for (int64_t row = std::min(end_run * kTrellisRows, codes.size(0)) - 1;
         row >= first_run * kTrellisRows; --row) {
      const auto above = [&](int lag) {
        return row % kTrellisRows < lag ? zeros.data() : row_of<float>(codes, row - lag);
      };
      auto* const own = row_of<float>(codes, row);
      const float* const previous = above(1);
      const float* const earlier = above(kernels::trellis_lag(weight.bits));
      for (int64_t i = 0; i < columns; ++i) {
        const auto code = [i](const float* line) { return static_cast<uint8_t>(line[i]); };
        own[i] = static_cast<float>(trellis.level(code(own) ^ code(earlier), code(previous)));
      }
    }
  });
}

Codec trellis_codec() {
  return {.name = kTrellisCodec,
          .part = &CompressedWeight::codebook,
          .levels = kernels::Levels::kTrellis,
          .validate = validate_trellis,
          .format = name_trellis,
          .decode = decode_trellis,
          .emit = emit_trellis};
}

}  // namespace torchsmash
