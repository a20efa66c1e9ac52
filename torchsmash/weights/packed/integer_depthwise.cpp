#include "torchsmash/weights/packed/integer_depthwise.h"

#include <cmath>

#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

/// Returns the step of codes that span all results, or zero if those have no such range.
float step_of_results(const kernels::Epilogue& epilogue) {
  const auto [kind, low, high] = epilogue.activation;
  const float step = high / kernels::kHighestWideCode;
  return kind == kernels::Activation::Kind::kClamp && !epilogue.adds_residual_last && low >= 0 &&
                 std::isnormal(step)
             ? step
             : 0;
}

bool has_integer_kernel(const CpuConvolution& depthwise) {
  const ConvolutionGeometry& geometry = depthwise.geometry;
  return depthwise.shape[0] >= kernels::IntegerFilter::kMinChannels &&
         kernels::slides(depthwise.shape.back(), geometry.stride.back(),
                         geometry.dilation.back()) &&
         depthwise.out.epilogue.is_clamped_affine();
}

/// Each tap's product is rounded to a unit, whereas the static layer rounds once, to a code.
double added_noise(const kernels::IntegerFilter& filter) {
  int64_t squares = 0;
  for (const int unit : std::span(filter.units(), filter.channels)) squares += int64_t{unit} * unit;
  return 0x1p-30 * static_cast<double>(squares * filter.taps) /
         static_cast<double>(filter.channels);
}

}  // namespace

IntegerDepthwise::IntegerDepthwise(const CpuConvolution& depthwise, float input_step,
                                   std::atomic<bool>* has_nan)
    : filter_{.taps = c10::multiply_integers(depthwise.kernel()), .channels = depthwise.shape[0]},
      factors_(filter_.channels, 1 / input_step),
      has_nan_(has_nan) {
  memory_ = empty_output({filter_.size()}, at::kShort);
  filter_.weights = memory_.data_ptr<int16_t>();
}

std::optional<IntegerDepthwise> IntegerDepthwise::between(const CpuConvolution& before,
                                                          const CpuConvolution& depthwise,
                                                          StaticQuantizer& quantizer) {
  constexpr double kMaxAddedNoise = 0.1;
  const float step = step_of_results(before.out.epilogue);
  if (step == 0 || !has_integer_kernel(depthwise)) return std::nullopt;
  kernels::Output out = depthwise.out;
  out.codes = quantizer.output(nullptr);
  IntegerDepthwise result(depthwise, step, out.codes.has_nan);
  if (!active_kernels().make_integer_filter(depthwise.taps().data_ptr<float>(), step, out,
                                            result.filter_) ||
      added_noise(result.filter_) > kMaxAddedNoise)
    return std::nullopt;
  return result;
}

kernels::Output IntegerDepthwise::writing_to(kernels::Output out, int16_t* inputs) const {
  out.y = nullptr;
  out.codes = {reinterpret_cast<uint8_t*>(inputs), factors_.data(), 0, kernels::kHighestWideCode,
               has_nan_};
  return out;
}

}  // namespace torchsmash
