#include "torchsmash/weights/format/decoder_source.h"

#include <fmt/ranges.h>

#include <cmath>

#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash {

DecoderSource::DecoderSource(const CompressedWeight& weight, const std::string& prefix)
    : weight_(weight), rows_(weight.rows()), columns_(weight.columns()), part_("self." + prefix) {
  line("v = {}{}", part_, has_values(weight_) ? "values" : "low_rank_up");
  if (weight_.bitmask.defined()) {
    spread_by_bitmask();
  } else if (weight_.positions.defined()) {
    spread_by_positions();
  } else if (has_codes(weight_)) {
    unpack("w", "v", weight_.bits, columns_);
  } else {
    line("w = v");
  }
  if (has_codes(weight_)) decode();
  if (has_codes(weight_) && is_sparse(weight_)) line("w = w.masked_fill_(kept == 0, 0)");
  if (has_factors(weight_)) {
    line("w = {1}torch.mm({0}low_rank_up.to({2}), {0}low_rank_down.to({2}))", part_,
         has_values(weight_) ? "w + " : "", kFloat);
  }
  fold_transform();
  std::vector<int64_t> permuted;
  std::vector<int64_t> inverse(weight_.axes.size());
  for (const int64_t axis : weight_.axes) {
    inverse[axis] = std::ssize(permuted);
    permuted.push_back(weight_.shape[axis]);
  }
  line("w = w.reshape({}).permute({}).contiguous()", permuted, inverse);
}

void DecoderSource::extract(std::string_view to, std::string_view from, int bits) {
  line("flat = torch.constant_pad_nd({}.reshape([-1]), [0, 2]).to({})", from, kLong);
  line("byte = torch.floor_divide(at, 8)");
  line("pair = flat.take(byte) + 256 * flat.take(byte + 1)");
  line("{} = torch.bitwise_and(torch.bitwise_right_shift(pair, at - 8 * byte), {}).to({})", to,
       (1 << bits) - 1, kFloat);
}

void DecoderSource::unpack(std::string_view to, const std::string& from, int bits, int64_t count) {
  if (bits == 8) return line("{} = {}.to({})", to, from, kFloat);
  if (bits == 4) {
    // Stock shifts of bytes are several times slower than arithmetic on floats.
    line("low = {}.to({})", from, kFloat);
    line("high = torch.floor_(low * 0.0625)");
    return line("{} = torch.stack([low.sub_(high, alpha=16), high], 2).flatten(1).narrow(1, 0, {})",
                to, count);
  }
  line(
      "at = torch.arange({}, device=v.device).unsqueeze(1) * (8 * {}.size(1)) + torch.arange({}, "
      "device=v.device) * {}",
      rows_, from, count, bits);
  extract(to, from, bits);
}

void DecoderSource::spread_by_bitmask() {
  unpack("kept", part_ + "bitmask", 1, columns_);
  if (!has_codes(weight_))
    return line("w = v.new_zeros([{}, {}]).masked_scatter_(kept != 0, v)", rows_, columns_);
  line("ends = kept.to({}).cumsum(1) * {}", kLong, weight_.bits);
  line("sizes = torch.floor_divide(ends.narrow(1, {}, 1) + 7, 8) * 8", columns_ - 1);
  line("at = (ends - {}).clamp_min(0) + sizes.cumsum(0) - sizes", weight_.bits);
  extract("w", "v", weight_.bits);
}

void DecoderSource::spread_by_positions() {
  const auto [kept, run] = weight_.pattern;
  const int64_t places = places_in_row(weight_.pattern, columns_);
  unpack("places", part_ + "positions", place_bits(weight_.pattern), places);
  line("index = places.to({}).reshape([{}, -1, {}])", kLong, rows_, kept);
  line("w = v.reshape([{}, -1])", rows_);
  if (has_codes(weight_)) unpack("w", "w", weight_.bits, places);
  const std::string zeros = fmt::format("w.new_zeros([{}, {}, {}])", rows_, places / kept, run);
  line("kept = {}.scatter_(2, index, 1).flatten(1).narrow(1, 0, {})", zeros, columns_);
  line("w = {}.scatter_(2, index, w.reshape(index.size())).flatten(1).narrow(1, 0, {})", zeros,
       columns_);
}

void DecoderSource::decode() {
  const int64_t groups = weight_.scales.size(1);
  const int64_t padding = groups * weight_.group_size - columns_;
  if (padding > 0) line("w = torch.constant_pad_nd(w, [0, {}])", padding);
  line("w = w.reshape([{}, {}, {}])", rows_, groups, weight_.group_size);
  codec_of(weight_).emit(weight_, *this);
  line("w = w.flatten(1).narrow(1, 0, {})", columns_);
}

void DecoderSource::fold_transform() {
  if (const int64_t block = weight_.rotation; block > 0) {
    line("h = torch.full([1, 1], {:#.17g}, dtype={}, device=v.device)",
         1 / std::sqrt(static_cast<double>(block)), kFloat);
    for (int64_t size = 1; size < block; size *= 2)
      line("h = torch.cat([torch.cat([h, h], 1), torch.cat([h, -h], 1)])");
    line("w = torch.mm(w.to({}).reshape([-1, {}]), h)", kFloat, block);
  }
  if (weight_.input_scales.defined()) {
    line("w = w.to({0}).reshape([-1, {1}]) * {2}input_scales.to({0})", kFloat,
         weight_.input_scales.size(0), part_);
  }
}

}  // namespace torchsmash
