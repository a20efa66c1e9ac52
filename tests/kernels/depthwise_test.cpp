// The depthwise convolution in 16-bit integers, against double precision.
#include "tests/kernels/random_matrix.h"

namespace torchsmash::kernels {
namespace {

/// Two lines of an image, and a depthwise layer that writes codes.
struct IntegerCase {
  static constexpr int64_t kChannels = 70;
  static constexpr int64_t kWidth = 39;
  static constexpr float kStep = 6.0F / kHighestWideCode;

  IntegerCase(int64_t taps_in_line, std::mt19937& random)
      : taps(taps_in_line),
        weights(normal(2 * taps * kChannels, random)),
        scales(normal(kChannels, random)),
        bias(normal(kChannels, random)),
        factors(normal(kChannels, random)),
        x(2 * kWidth * kChannels),
        memory(IntegerFilter{nullptr, 2 * taps, kChannels}.size()) {
    for (float& factor : factors) factor *= 10;
    // The windows at pixels 10 and 24 have the largest and the smallest sum.
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t pixel = i / kChannels % kWidth;
      const int64_t tap = (pixel + 14 - 10 + taps / 2) % 14;
      x[i] = static_cast<int16_t>(random() % kHighestWideCode / 4);
      if (tap >= taps) continue;
      const float weight =
          weights[(i / kChannels / kWidth * taps + tap) * kChannels + i % kChannels];
      x[i] = (weight > 0) == (pixel < 17) ? kHighestWideCode : 0;
    }
  }

  IntegerFilter filter() { return {memory.data(), 2 * taps, kChannels}; }

  bool make_filter(const KernelSet& set) {
    const Output out = {.rows = {0, kChannels},
                        .bias = bias.data(),
                        .epilogue = {.scales = scales.data(), .activation = activation},
                        .codes = {.factors = factors.data(), .zero_point = zero_point}};
    return set.make_integer_filter(weights.data(), kStep, out, filter());
  }

  double exact_code(int64_t center, int64_t channel) const {
    double sum = 0;
    for (int64_t tap = 0; tap < 2 * taps; ++tap) {
      const int64_t pixel = center - taps / 2 + tap % taps;
      if (pixel < 0 || pixel >= kWidth) continue;
      sum += double{kStep} * x[(tap / taps * kWidth + pixel) * kChannels + channel] *
             weights[tap * kChannels + channel];
    }
    double y = sum * scales[channel] + bias[channel];
    if (activation.kind == Activation::Kind::kClamp)
      y = std::clamp<double>(y, activation.low, activation.high);
    return std::clamp(y * factors[channel] + zero_point, 0.0, 255.0);
  }

  void check(const KernelSet& set, int64_t stride) {
    ASSERT_TRUE(make_filter(set));
    const int64_t outputs = (kWidth - 1) / stride + 1;
    const WindowsOf<int16_t>::Line lines[] = {{x.data(), memory.data()},
                                              {&x[kWidth * kChannels], &memory[taps * kChannels]}};
    std::vector<uint8_t> codes(outputs * kChannels + 1, 7);
    set.depthwise_int16({lines, kWidth, kChannels, outputs, taps, stride, /*padding=*/taps / 2},
                        filter(), codes.data());
    ASSERT_EQ(codes.back(), 7);
    for (int64_t i = 0; i < outputs * kChannels; ++i) {
      // Each weight, each product and the bias are off by at most half a unit.
      const double unit = filter().units()[i % kChannels] * 0x1p-15;
      ASSERT_NEAR(codes[i], exact_code(i / kChannels * stride, i % kChannels),
                  0.501 + (2.0 * static_cast<double>(taps) + 0.5) * unit)
          << set.name << ", " << taps << " taps, output " << i;
    }
  }

  int64_t taps;
  std::vector<float> weights;
  std::vector<float> scales;
  std::vector<float> bias;
  std::vector<float> factors;
  std::vector<int16_t> x;
  std::vector<int16_t> memory;
  Activation activation = {};
  int zero_point = 100;
};

TEST(IntegerDepthwise, GivesTheNearestCodesAndNeverOverflows) {
  using enum Activation::Kind;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (const auto& [taps, stride] : {std::pair(3, 1), {3, 2}, {5, 1}, {5, 2}, {7, 1}}) {
    for (const Activation activation :
         {Activation{}, {kClamp, 0, 6}, {kClamp, 0, INFINITY}, {kClamp, -1, 0.5}}) {
      IntegerCase layer(taps, random);
      layer.activation = activation;
      layer.zero_point = static_cast<int>(random() % 3 * 100);
      for (const KernelSet& set : supported_kernel_sets()) layer.check(set, stride);
    }
  }
}

TEST(IntegerDepthwise, RefusesWeightsThatSixteenBitsCannotHold) {
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (const KernelSet& set : supported_kernel_sets()) {
    for (const float bad : {1e9F, -INFINITY, NAN}) {
      for (const auto part : {&IntegerCase::weights, &IntegerCase::scales, &IntegerCase::bias}) {
        IntegerCase layer(3, random);
        (layer.*part).back() = bad;
        EXPECT_FALSE(layer.make_filter(set)) << set.name << ", " << bad;
      }
    }
  }
}

}  // namespace
}  // namespace torchsmash::kernels
