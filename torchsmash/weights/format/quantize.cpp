// Built without fused multiply-add, which would move ties away from where ggml puts them.
#include "torchsmash/weights/format/quantize.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/cpu/panels.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

using Values = std::span<const float>;

/// Searches scales from `tight` to 6% above it. With many levels, so small a change gives each
/// value an unrelated error, and the best candidate has about a quarter less squared error.
float search_scale(Values group, float tight, int bits) {
  constexpr int kTrials = 16;
  if (!std::isnormal(tight)) return tight;
  const bool fits_half = std::abs(tight) > 0x1p-19F && std::abs(tight) < 60000;
  const auto top = static_cast<float>((1 << (bits - 1)) - 1);
  std::array<float, kTrials> scales = {};
  std::array<float, kTrials> inverses = {};
  std::array<float, kTrials> errors = {};
  for (int i = 0; i < kTrials; ++i) {
    const float scale = tight * (1 + static_cast<float>(i) / 256);
    scales[i] = fits_half ? static_cast<float>(at::Half(scale)) : scale;
    inverses[i] = 1 / scales[i];
  }
  for (const float value : group) {
    for (int i = 0; i < kTrials; ++i) {
      const float level = value * inverses[i];
      const float error = level - std::min(rounded(level), top);
      errors[i] += error * error;
    }
  }
  for (int i = 0; i < kTrials; ++i) errors[i] *= scales[i] / tight * (scales[i] / tight);
  return scales[std::ranges::min_element(errors) - errors.begin()];
}

float fit_scale(Values group, const QuantScheme& format) {
  if (format.grid == Grid::kZeroPoint) {
    const auto [low, high] = std::ranges::minmax(group);
    const double range = double{std::max(high, 0.0F)} - std::min(low, 0.0F);
    return static_cast<float>(range / ((1 << format.bits) - 1));
  }
  // The first of equal magnitudes, and +0 for a group of zeros, as in ggml.
  float peak = 0;
  for (const float value : group) peak = std::abs(value) > std::abs(peak) ? value : peak;
  if (format.grid == Grid::kNf4) return std::abs(peak);
  if (format.grid == Grid::kIq4Nl) return peak / kIq4NlLevels.front();
  if (format.grid == Grid::kGgmlQ8) return std::abs(peak) / 127;
  const float tight = peak / -static_cast<float>(1 << (format.bits - 1));
  return format.grid == Grid::kSymmetric && format.bits == 8
             ? search_scale(group, tight, format.bits)
             : tight;
}

/// Writes a group's codes, and returns the code of zero.
uint8_t quantize_group(Values group, float scale, const QuantScheme& format, uint8_t* codes) {
  const auto top = static_cast<float>((1 << format.bits) - 1);
  const auto clamped = [top](float code) {
    return static_cast<uint8_t>(std::clamp(code, 0.0F, top));
  };
  const float inverse = std::isfinite(1 / scale) ? 1 / scale : 0;
  auto zero = static_cast<float>(1 << (format.bits - 1));
  if (format.grid == Grid::kZeroPoint) {
    zero = clamped(std::nearbyint(-std::min(std::ranges::min(group), 0.0F) * inverse));
  }
  const auto each = [&](const auto& code_of) {
    for (const float value : group) *codes++ = code_of(value * inverse);
  };
  if (const CodebookLevels* levels = levels_of(format.grid)) {
    each([levels](float x) {
      uint8_t code = 0;
      for (size_t i = 1; i < levels->size(); ++i) code += 2 * x > (*levels)[i - 1] + (*levels)[i];
      return code;
    });
  } else if (format.grid == Grid::kGgmlQ4) {
    each([&](float x) { return clamped(x + 8.5F); });
  } else if (format.grid == Grid::kGgmlQ8) {
    each([&](float x) { return clamped(std::round(x) + zero); });
  } else {
    each([&](float x) { return clamped(std::rint(x) + zero); });
  }
  return static_cast<uint8_t>(zero);
}

}  // namespace

const CodebookLevels* levels_of(Grid grid) {
  return grid == Grid::kNf4 ? &kNf4Levels : grid == Grid::kIq4Nl ? &kIq4NlLevels : nullptr;
}

// f16 overflows above 65504, and below 2^-19 keeps fewer than 5 bits of a scale. That matters when
// it hits a whole row, which a norm may amplify. ggml's formats accept the loss, so here they do
// too.
at::ScalarType scale_type(const at::Tensor& scales, Grid grid) {
  const at::Tensor largest = scales.abs().amax(1);
  const bool too_small = !is_ggml(grid) && (largest.gt(0) & largest.lt(0x1p-19)).any().item<bool>();
  return largest.max().item<float>() > 65504 || too_small ? at::kFloat : at::kHalf;
}

CompressedWeight quantize_to_nearest(const at::Tensor& weight, std::vector<int64_t> axes,
                                     const QuantScheme& format) {
  TORCH_INTERNAL_ASSERT(format.grid != Grid::kOffset && format.grid != Grid::kTrellis);
  const at::Tensor matrix = to_matrix(weight, axes).to(at::kFloat);
  const int64_t rows = matrix.size(0);
  const int64_t columns = matrix.size(1);
  const int64_t size = std::min(format.group_size, columns);
  const int64_t groups = kernels::divide_up(columns, size);

  const float* const values = matrix.data_ptr<float>();
  const auto group_at = [&](int64_t row, int64_t group) {
    return Values(values + row * columns + group * size, std::min(size, columns - group * size));
  };

  const at::Tensor exact = at::empty({rows, groups}, at::kFloat);
  for_rows(rows, columns, [&](int64_t begin, int64_t end) {
    auto* scale = exact.data_ptr<float>() + begin * groups;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t g = 0; g < groups; ++g) *scale++ = fit_scale(group_at(row, g), format);
    }
  });

  CompressedWeight result{
      .shape = weight.sizes().vec(),
      .axes = std::move(axes),
      .values = at::empty({rows, packed_bytes(columns, format.bits)}, at::kByte),
      .bits = format.bits,
      .group_size = size,
      .scales = exact.to(scale_type(exact, format.grid)),
  };
  if (format.grid == Grid::kZeroPoint) {
    result.zero_points = at::empty({rows, packed_bytes(groups, format.bits)}, at::kByte);
  }
  if (const CodebookLevels* levels = levels_of(format.grid)) {
    result.codebook = at::tensor(at::ArrayRef<float>(*levels));
  }

  // Codes are most accurate when computed with the stored scale. ggml uses the unrounded one.
  const at::Tensor used = is_ggml(format.grid) ? exact : result.scales.to(at::kFloat);
  for_rows(rows, columns, [&](int64_t begin, int64_t end) {
    std::vector<uint8_t> codes(columns);
    std::vector<uint8_t> zeros(groups);
    const auto* scale = used.data_ptr<float>() + begin * groups;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t g = 0; g < groups; ++g) {
        zeros[g] = quantize_group(group_at(row, g), *scale++, format, &codes[g * size]);
      }
      pack_bits(codes, format.bits, row_of<uint8_t>(result.values, row));
      if (result.zero_points.defined())
        pack_bits(zeros, format.bits, row_of<uint8_t>(result.zero_points, row));
    }
  });
  return result;
}

CompressedWeight quantize_rows_min_max(const at::Tensor& matrix, int bits) {
  const int top = (1 << bits) - 1;
  const at::Tensor values = matrix.to(at::kFloat);
  const auto [low, high] = values.aminmax(1, /*keepdim=*/true);
  const at::Tensor scales = ((high.to(at::kDouble) - low) / top).to(at::kFloat);
  const at::Tensor codes = (values - low).div_(scales).nan_to_num_().round_().clamp_(0, top);
  return {.shape = matrix.sizes().vec(),
          .axes = {0, 1},
          .values = pack_rows(codes.to(at::kByte), bits),
          .bits = bits,
          .group_size = matrix.size(1),
          .scales = scales,
          .offsets = low};
}

}  // namespace torchsmash
