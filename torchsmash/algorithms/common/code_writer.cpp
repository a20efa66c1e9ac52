#include "torchsmash/algorithms/common/code_writer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/panels.h"
#include "torchsmash/algorithms/common/trellis_writer.h"
#include "torchsmash/algorithms/common/weight_work.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

constexpr float kLargestHalf = 65504;
constexpr int kSnapSteps = 1024;

/// NaN becomes `low`.
float clamped(float value, float low, float high) { return std::min(high, std::max(low, value)); }

float inverse_of(float scale) { return std::isnormal(scale) ? 1 / scale : 0; }

bool has_two_ends(Grid grid) { return grid == Grid::kZeroPoint || grid == Grid::kOffset; }

float peak_of(std::span<const float> values) {
  const auto [low, high] = std::ranges::minmax(values);
  return high > -low ? high : low;
}

/// Returns the smallest fraction of a group's range that is worth trying. Fewer levels and larger
/// groups gain from more clipping.
float least_share(int bits, size_t count) {
  constexpr std::array kByBits = {0.35F, 0.5F, 0.65F, 0.76F, 0.85F, 0.9F, 0.94F};
  const float share = kByBits.at(bits - 2);
  return count > 128 ? share * share : share;
}

/// Returns whether f16 can hold the scales. The bounds are those of `quantize_to_nearest`, with
/// headroom for values that error feedback moves.
bool fits_half(const at::Tensor& matrix, const QuantScheme& format) {
  const auto steps = static_cast<float>(1 << (format.bits - 1));
  const at::Tensor peaks = at::maximum(matrix.amax(1), -matrix.amin(1));
  const float most = format.grid == Grid::kOffset || format.grid == Grid::kNf4 ? 1 : 1 / steps;
  const float least = format.grid == Grid::kIq4Nl ? 1.0F / 127 : 1 / steps;
  const bool is_too_small =
      !is_ggml(format.grid) && (peaks.gt(0) & peaks.lt(0x1p-19F / least)).any().item<bool>();
  return !is_too_small && 2 * most * peaks.max().item<float>() <= kLargestHalf;
}

}  // namespace

CodeWriter::CodeWriter(const at::Tensor& matrix, const QuantScheme& format)
    : format_(format),
      codebook_(levels_of(format.grid)),
      columns_(matrix.size(1)),
      group_size_(std::min(format.group_size, columns_)),
      groups_(kernels::divide_up(columns_, group_size_)),
      lowest_(format.grid == Grid::kGgmlQ8 ? 1 : 0),  // ggml's kernels cannot negate -128.
      highest_(static_cast<float>((1 << format.bits) - 1)),
      has_half_scales_(fits_half(matrix, format)),
      levels_(matrix.size(0) * groups_),
      codes_(at::empty(matrix.sizes(), at::kByte)),
      first_code_(codes_.data_ptr<uint8_t>()) {
  for (int step = 0; codebook_ != nullptr && step <= kSnapSteps; ++step) {
    const float level =
        std::lerp(codebook_->front(), codebook_->back(), static_cast<float>(step) / kSnapSteps);
    snapped_.push_back((*codebook_)[nearest_entry(level)]);
  }
}

uint8_t CodeWriter::nearest_entry(float level) const {
  uint8_t code = 0;
  for (size_t i = 1; i < codebook_->size(); ++i)
    code += 2 * level > (*codebook_)[i - 1] + (*codebook_)[i];
  return code;
}

GroupLevels CodeWriter::stored(GroupLevels levels) const {
  if (!has_half_scales_) return levels;
  for (float* part : {&levels.scale, &levels.offset})
    *part = at::Half(clamped(*part, -kLargestHalf, kLargestHalf));
  return levels;
}

GroupLevels CodeWriter::between(float low, float high) const {
  if (format_.grid == Grid::kOffset)
    return stored({.scale = high / highest_ - low / highest_, .offset = low});
  low = std::min(low, 0.0F);
  GroupLevels levels = stored({.scale = std::max(high, 0.0F) / highest_ - low / highest_});
  levels.zero = rounded(clamped(-low * inverse_of(levels.scale), 0, highest_));
  return levels;
}

GroupLevels CodeWriter::reaching(float peak) const {
  if (codebook_ != nullptr) return stored({.scale = peak / codebook_->front()});
  const auto zero = static_cast<float>(1 << (format_.bits - 1));
  return stored({.scale = peak / (lowest_ - zero), .zero = zero});
}

GroupLevels CodeWriter::spanning(std::span<const float> values) const {
  if (!has_two_ends(format_.grid)) return reaching(peak_of(values));
  const auto [low, high] = std::ranges::minmax(values);
  return between(low, high);
}

// The min-max parameters are always among the trials.
CodeWriter::Trials CodeWriter::trials_for(std::span<const float> values) const {
  const float reach = 1 - least_share(format_.bits, values.size());
  Trials trials;
  if (!has_two_ends(format_.grid)) {
    // A scale that is a little too large can still suit the other values better.
    constexpr float kSlack = 0.1F;
    const float step = (reach + kSlack) / (kTrials - 1);
    const float first = 1 - step * rounded(reach / step);
    const float peak = peak_of(values);
    for (int i = 0; i < kTrials; ++i)
      trials[i] = reaching(peak * (first + step * static_cast<float>(i)));
    return trials;
  }
  constexpr std::array kCuts = {0.0F, 0.08F, 0.2F, 0.38F, 0.64F, 1.0F};
  static_assert(kCuts.size() * kCuts.size() == kTrials);
  const auto [low, high] = std::ranges::minmax(values);
  const float most = reach * (high / 2 - low / 2);
  for (size_t i = 0; i < kTrials; ++i)
    trials[i] =
        between(low + most * kCuts[i / kCuts.size()], high - most * kCuts[i % kCuts.size()]);
  return trials;
}

// The trials run along the vector lanes. Errors are in units of the first trial's scale, so that
// their squares stay in range.
std::array<float, CodeWriter::kTrials> CodeWriter::errors_of(const Trials& trials,
                                                             std::span<const float> values,
                                                             const float* importance) const {
  std::array<float, kTrials> inverses = {};
  std::array<float, kTrials> shifts = {};
  std::array<float, kTrials> errors = {};
  for (int i = 0; i < kTrials; ++i) {
    inverses[i] = inverse_of(trials[i].scale);
    shifts[i] = trials[i].zero - trials[i].offset * inverses[i];
  }
  const auto sum_errors = [&](const auto& nearest) {
    for (size_t j = 0; j < values.size(); ++j) {
      const float value = values[j];
      const float weight = importance[j];
      for (int i = 0; i < kTrials; ++i) {
        const float level = value * inverses[i] + shifts[i];
        const float error = level - nearest(level);
        errors[i] += weight * error * error;
      }
    }
  };
  if (codebook_ == nullptr) {
    sum_errors([low = lowest_, high = highest_](float level) {
      return rounded(clamped(level, low, high));
    });
  } else {
    const float low = codebook_->front();
    const float density = kSnapSteps / (codebook_->back() - low);
    sum_errors([low, density, snapped = snapped_.data()](float level) {
      return snapped[static_cast<int>(rounded(clamped((level - low) * density, 0, kSnapSteps)))];
    });
  }
  for (int i = 0; i < kTrials; ++i) {
    const float unit = trials[i].scale * inverses[0];
    errors[i] = inverses[i] == 0 ? INFINITY : errors[i] * unit * unit;
  }
  return errors;
}

GroupLevels CodeWriter::search(std::span<const float> values, const float* importance) const {
  const Trials trials = trials_for(values);
  if (!std::isnormal(trials[0].scale)) return spanning(values);
  const std::array errors = errors_of(trials, values, importance);
  return trials[std::ranges::min_element(errors) - errors.begin()];
}

float CodeWriter::put(int64_t row, int64_t column, float value) {
  const GroupLevels& levels = levels_[row * groups_ + column / group_size_];
  const float level = (value - levels.offset) * inverse_of(levels.scale);
  uint8_t& code = first_code_[row * columns_ + column];
  if (codebook_ != nullptr) return levels.scale * (*codebook_)[code = nearest_entry(level)];
  const float steps = rounded(clamped(level, lowest_ - levels.zero, highest_ - levels.zero));
  code = static_cast<uint8_t>(steps + levels.zero);
  return levels.scale * steps + levels.offset;
}

CompressedWeight CodeWriter::finish() const {
  const auto by_group = [&](float GroupLevels::* part, at::ScalarType type) {
    const at::Tensor all = at::empty({codes_.size(0), groups_}, at::kFloat);
    std::ranges::transform(levels_, all.data_ptr<float>(), part);
    return all.to(type);
  };
  const at::ScalarType type = has_half_scales_ ? at::kHalf : at::kFloat;
  CompressedWeight weight{.shape = codes_.sizes().vec(),
                          .axes = {0, 1},
                          .values = pack_rows(codes_, format_.bits),
                          .bits = format_.bits,
                          .group_size = group_size_,
                          .scales = by_group(&GroupLevels::scale, type)};
  if (format_.grid == Grid::kZeroPoint)
    weight.zero_points = pack_rows(by_group(&GroupLevels::zero, at::kByte), format_.bits);
  if (format_.grid == Grid::kOffset) weight.offsets = by_group(&GroupLevels::offset, type);
  if (codebook_ != nullptr) weight.codebook = at::tensor(at::ArrayRef<float>(*codebook_));
  return weight;
}

CompressedWeight quantize_by_groups(const at::Tensor& matrix, const QuantScheme& format,
                                    const ChooseLevels& choose) {
  const at::Tensor values = matrix.to(at::kFloat).contiguous();
  const int64_t columns = values.size(1);
  CodeWriter writer(values, format);
  for_rows(values.size(0), columns, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const float* const own = row_of<float>(values, row);
      for (int64_t group = 0; group < writer.groups(); ++group) {
        const int64_t first = group * writer.group_size();
        const int64_t last = std::min(first + writer.group_size(), columns);
        writer.set_levels(row, group, choose(writer, {own + first, own + last}, first));
        for (int64_t column = first; column < last; ++column) writer.put(row, column, own[column]);
      }
    }
  });
  return writer.finish();
}

CompressedWeight quantize_with_clipping(const at::Tensor& matrix, const QuantScheme& format,
                                        const at::Tensor& importance) {
  if (format.grid == Grid::kTrellis) return quantize_with_trellis(matrix, format);
  const at::Tensor weights =
      importance.defined() ? importance.contiguous() : at::ones({matrix.size(1)}, at::kFloat);
  return quantize_by_groups(
      matrix, format,
      [all = weights.data_ptr<float>()](const CodeWriter& writer, auto values, int64_t first) {
        return writer.search(values, all + first);
      });
}

CompressedWeight quantize_rtn(const at::Tensor& matrix, const QuantScheme& format) {
  if (!matrix.defined() || matrix.dim() != 2 || matrix.numel() == 0 ||
      std::isnan(matrix.max().item<double>()))
    fail("quantize_rtn takes a matrix that is not empty and holds no NaN");
  if (format.bits < 2 || format.bits > 8 || format.group_size < 1)
    fail("quantize_rtn takes 2 to 8 bits in groups of 1 or more, not {} in groups of {}",
         format.bits, format.group_size);
  if (format.grid == Grid::kTrellis) return quantize_with_trellis(matrix, format);
  if (format.grid != Grid::kOffset) return quantize_to_nearest(matrix, {0, 1}, format);
  return quantize_by_groups(matrix, format, [](const CodeWriter& writer, auto values, int64_t) {
    return writer.spanning(values);
  });
}

}  // namespace torchsmash
