#include "torchsmash/weights/format/input_transform.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "torchsmash/base/fail.h"
#include "torchsmash/device/cpu_kernels.h"
#include "torchsmash/device/cuda_launch.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// The fast Walsh-Hadamard transform of each block. It is its own inverse.
template <typename T>
void rotate(std::span<T> values, int64_t block) {
  const auto norm = static_cast<T>(1 / std::sqrt(static_cast<double>(block)));
  T* const end = values.data() + values.size();
  for (T& value : values) value *= norm;
  int64_t half = 1;
  if (block >= 4) {  // The first two rounds together, as their runs are too short to vectorize.
    for (T* x = values.data(); x != end; x += 4) {
      const std::array<T, 4> pairs = {x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]};
      x[0] = pairs[0] + pairs[2];
      x[1] = pairs[1] + pairs[3];
      x[2] = pairs[0] - pairs[2];
      x[3] = pairs[1] - pairs[3];
    }
    half = 4;
  }
  for (; half < block; half *= 2) {
    for (T* run = values.data(); run != end; run += 2 * half) {
      T* __restrict const low = run;
      T* __restrict const high = run + half;
      for (int64_t i = 0; i < half; ++i) {
        const T difference = low[i] - high[i];
        low[i] += high[i];
        high[i] = difference;
      }
    }
  }
}

/// Rotates with matmuls. Sylvester's Hadamard matrix is a Kronecker product of smaller ones, each
/// of which is the top left corner of any larger one.
at::Tensor rotated_by_matmuls(const at::Tensor& x, int64_t block, const at::Tensor& signs) {
  const at::NoTF32Guard full_precision;
  int64_t done = signs.size(0);
  const at::Tensor matrix = signs.to(x.scalar_type());
  at::Tensor result = x.reshape({-1, done}).mm(matrix);
  for (int64_t size = 0; done < block; done *= size) {
    size = std::min(block / done, signs.size(0));
    result = matrix.slice(0, 0, size).slice(1, 0, size).matmul(result.reshape({-1, size, done}));
  }
  return result.reshape(x.sizes()) / std::sqrt(static_cast<double>(block));
}

at::Tensor rotated(const at::Tensor& x, const InputTransform& transform) {
  const int64_t block = transform.rotation;
  if (block == 0) return x;
  if (!x.is_cpu()) return rotated_by_matmuls(x, block, transform.signs);
  at::Tensor result = x.clone(at::MemoryFormat::Contiguous);
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "rotated", [&] {
    auto* const values = result.data_ptr<scalar_t>();
    for_rows(x.numel() / block, block, [&](int64_t begin, int64_t end) {
      rotate(std::span(values + begin * block, values + end * block), block);
    });
  });
  return result;
}

at::Tensor scaled(const at::Tensor& x, const at::Tensor& scales, bool divides) {
  if (!scales.defined()) return x;
  const at::Tensor sets = x.unflatten(-1, {-1, scales.size(0)});
  return (divides ? sets / scales : sets * scales).flatten(-2);
}

/// Sets each value to `change(value, factor)`, with the factors repeated as often as it takes.
template <typename Change>
void by_channel(std::span<float> values, const at::Tensor& factors, const Change& change) {
  const float* __restrict const factor = factors.data_ptr<float>();
  const int64_t period = factors.size(0);
  if (period == 1) {
    for (float& value : values) value = change(value, *factor);
    return;
  }
  for (; !values.empty(); values = values.subspan(period)) {
    for (int64_t i = 0; i < period; ++i) values[i] = change(values[i], factor[i]);
  }
}

void fake_quantize(std::span<float> values, const InputRange& range) {
  const float step = range.step;
  const float inverse = 1 / step;
  const auto low = static_cast<float>(-range.zero_point);
  const auto high = static_cast<float>((1 << range.bits) - 1 - range.zero_point);
  for (float& value : values) value = rounded(std::clamp(value * inverse, low, high)) * step;
}

at::Tensor applied_on_gpu(const InputTransform& transform, const at::Tensor& x) {
  const auto values_of = [](const at::Tensor& part) -> kernels::cuda::Factors {
    if (!part.defined()) return {};
    return {part.data_ptr<float>(), static_cast<int>(part.size(0))};
  };
  const auto [bits, step, zero_point, serves_skips] = transform.range;
  at::Tensor result = at::empty(x.sizes(), x.options());
  launch_on(x.device(), [&](const auto& kernels, const auto& target) {
    kernels.transform(target, {.x = floats_of(x),
                               .out = floats_of(result),
                               .count = x.numel(),
                               .thresholds = values_of(transform.thresholds),
                               .scales = values_of(transform.scales),
                               .rotation = static_cast<int>(transform.rotation),
                               .step = bits == 0 ? 0 : step,
                               .low = static_cast<float>(-zero_point),
                               .high = static_cast<float>((1 << bits) - 1 - zero_point)});
  });
  return result;
}

std::string content_of(const InputTransform& transform) {
  const auto [bits, step, zero_point, serves_skips] = transform.range;
  std::string content = fmt::format("{} {} {} {}", transform.rotation, bits, step, zero_point);
  for (const at::Tensor& part : {transform.thresholds, transform.scales}) {
    const at::Tensor values = part.defined() ? part.cpu().contiguous() : at::empty({0});
    content += fmt::format(" {}:", values.numel());
    content.append(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  }
  return content;
}

at::Tensor contiguous_as(const at::Tensor& part, at::ScalarType type) {
  return part.defined() ? part.to(type).clone(at::MemoryFormat::Contiguous) : part;
}

}  // namespace

InputTransform InputTransform::of(const CompressedWeight& weight) {
  return {contiguous_as(weight.input_thresholds, at::kFloat),
          contiguous_as(weight.input_scales, at::kFloat), weight.rotation, weight.input_range};
}

void InputTransform::store_in(CompressedWeight& weight) const {
  weight.input_thresholds = contiguous_as(thresholds, at::kFloat);
  weight.input_scales = contiguous_as(scales, at::kHalf);
  weight.rotation = rotation;
  weight.input_range = range;
}

InputTransform InputTransform::to(at::Device device) const {
  const auto moved = [&](const at::Tensor& part) {
    return part.defined() ? part.to(device).contiguous() : part;
  };
  InputTransform result = {moved(thresholds), moved(scales), rotation, range};
  if (device.is_cpu()) return result;
  if (rotation > kernels::cuda::kMaxRotation)
    fail("a GPU rotates at most {} channels together, not {}", kernels::cuda::kMaxRotation,
         rotation);
  result.content = content_of(*this);
  if (rotation > 0) {
    const int64_t size = std::min<int64_t>(rotation, 128);
    result.signs = rotated(at::eye(size, at::kFloat), {.rotation = size}).sign().to(device);
  }
  return result;
}

void InputTransform::check_width(int64_t width) const {
  for (const at::Tensor* part : {&thresholds, &scales}) {
    if (part->defined() && width % part->size(0) != 0)
      fail("the layer was calibrated for {} input channels, and gets {}", part->size(0), width);
  }
}

bool InputTransform::operator==(const InputTransform& other) const {
  const auto values_of = [](const at::Tensor& part) {
    return part.defined() ? at::ArrayRef(part.data_ptr<float>(), part.numel())
                          : at::ArrayRef<float>();
  };
  return rotation == other.rotation && range == other.range &&
         values_of(thresholds).equals(values_of(other.thresholds)) &&
         values_of(scales).equals(values_of(other.scales));
}

void InputTransform::apply(const float* x, int64_t count, int64_t width, float* y) const {
  const std::span all(y, count * width);
  if (thresholds.defined()) {
    std::copy_n(std::exchange(x, y), all.size(), y);
    by_channel(all, thresholds,
               [](float value, float least) { return std::abs(value) < least ? 0 : value; });
  }
  const int64_t size = scales.defined() ? scales.size(0) : width;
  active_kernels().hadamard(x, count * width / size, size,
                            scales.defined() ? scales.data_ptr<float>() : nullptr,
                            std::max<int64_t>(rotation, 1), y);
  if (range.bits > 0) fake_quantize(all, range);
}

at::Tensor InputTransform::apply(const at::Tensor& x) const {
  const int64_t width = x.size(-1);
  check_width(width);
  if (!x.is_cpu()) return applied_on_gpu(*this, x);
  at::Tensor result = at::detail::empty_cpu(x.sizes(), at::kFloat);
  const float* const from = x.data_ptr<float>();
  auto* const to = result.data_ptr<float>();
  for_rows(x.numel() / width, width, [&](int64_t first, int64_t end) {
    for (const int64_t step = kernels::divide_up(kGrain / 8, width); first < end; first += step)
      apply(from + first * width, std::min(step, end - first), width, to + first * width);
  });
  return result;
}

at::Tensor InputTransform::mix(const at::Tensor& x) const {
  return rotated(scaled(x, scales, /*divides=*/false), *this);
}

at::Tensor InputTransform::unmix(const at::Tensor& x) const {
  return scaled(rotated(x, *this), scales, /*divides=*/true);
}

at::Tensor InputTransform::fold(const at::Tensor& matrix) const {
  return scaled(rotated(matrix, *this), scales, /*divides=*/false);
}

at::Tensor InputTransform::unfold(const at::Tensor& matrix) const {
  return rotated(scaled(matrix, scales, /*divides=*/true), *this);
}

}  // namespace torchsmash
