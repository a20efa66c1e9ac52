// The kernels that read no weight, against double precision.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "kernels/cpu/kernel_set.h"

namespace torchsmash::kernels {
namespace {

class Steps : public ::testing::Test {
 protected:
  std::vector<float> normal(int64_t count, float deviation = 1) {
    std::normal_distribution<float> distribution(0, deviation);
    std::vector<float> values(count);
    for (float& value : values) value = distribution(random_);
    return values;
  }

  template <typename Check>
  static void for_each_case(const Check& check) {
    for (const KernelSet& set : supported_kernel_sets()) {
      for (const int64_t size : {2, 6, 16, 34, 64, 130}) {
        SCOPED_TRACE(std::string(set.name) + ", size " + std::to_string(size));
        check(set, size);
      }
    }
  }

 private:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the cases must repeat.
  std::mt19937 random_{1};
};

double dot(const float* a, const float* b, int64_t size) {
  return std::inner_product(a, a + size, b, 0.0, std::plus(),
                            [](double x, double y) { return x * y; });
}

TEST_F(Steps, Transpose) {
  for_each_case([&](const KernelSet& set, int64_t rows) {
    constexpr int64_t kColumns = 37;
    const std::vector<float> from = normal(rows * (kColumns + 1));
    std::vector<float> to(kColumns * (rows + 1));
    std::vector<float> expected = to;
    for (int64_t i = 0; i < rows * kColumns; ++i)
      expected[i % kColumns * (rows + 1) + i / kColumns] = from[i + i / kColumns];
    set.transpose(from.data(), kColumns + 1, rows, kColumns, to.data(), rows + 1);
    EXPECT_EQ(to, expected);
  });
}

TEST_F(Steps, TransposeInterleavesThreeColours) {
  for_each_case([&](const KernelSet& set, int64_t pixels) {
    const std::vector<float> from = normal(3 * pixels);
    std::vector<float> to(3 * pixels + 1);
    std::vector<float> expected = to;
    for (int64_t i = 0; i < 3 * pixels; ++i) expected[i] = from[i % 3 * pixels + i / 3];
    set.transpose(from.data(), pixels, 3, pixels, to.data(), 3);
    EXPECT_EQ(to, expected);
  });
}

TEST_F(Steps, AFoldedBatchNormHasNoDenormals) {
  const std::vector<float> ones(3, 1);
  const std::vector<float> weight = {7e-42F, 2e-38F, NAN};
  for (const KernelSet& set : supported_kernel_sets()) {
    std::vector<float> scales = ones;
    std::vector<float> bias(3, 2);
    set.fold_batch_norm({ones.data(), ones.data(), weight.data()}, scales, bias.data());
    for (const std::vector<float>& folded : {scales, bias})
      EXPECT_TRUE(folded[0] == 0 && folded[1] == 2e-38F && std::isnan(folded[2])) << set.name;
  }
}

TEST_F(Steps, RmsNorm) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    const std::vector<float> x = normal(size);
    const std::vector<float> weight = normal(size);
    std::vector<float> y(size + 1);
    set.rms_norm(x, weight.data(), 0.5F, y.data());
    const double length =
        std::sqrt(dot(x.data(), x.data(), size) / static_cast<double>(size) + 0.5);
    for (int64_t i = 0; i < size; ++i) EXPECT_NEAR(y[i], x[i] / length * weight[i], 2e-6);
    EXPECT_EQ(y[size], 0);
  });
}

TEST_F(Steps, LayerNorm) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    std::vector<float> x = normal(size);
    for (float& value : x) value += 30;
    const std::vector<float> parts = normal(2 * size);
    std::vector<float> y(size + 1);
    const LayerNorm norm = {std::span(parts).first(size), &parts[size], 0.5F};
    set.layer_norm(norm, x.data(), {}, y.data());
    const double mean = std::reduce(x.begin(), x.end(), 0.0) / static_cast<double>(size);
    const double variance = dot(x.data(), x.data(), size) / static_cast<double>(size) - mean * mean;
    for (int64_t i = 0; i < size; ++i)
      EXPECT_NEAR(y[i], (x[i] - mean) / std::sqrt(variance + 0.5) * parts[i] + parts[size + i],
                  2e-5);
    EXPECT_EQ(y[size], 0);

    std::vector<float> sum(size + 1);
    std::vector<float> of_sum(size + 1);
    set.layer_norm(norm, x.data(), {parts.data(), sum.data()}, of_sum.data());
    for (int64_t i = 0; i < size; ++i) EXPECT_EQ(sum[i], x[i] + parts[i]);
    EXPECT_EQ(sum[size], 0);
    set.layer_norm(norm, sum.data(), {}, y.data());
    EXPECT_EQ(of_sum, y);
  });
}

double activated(const Activation& activation, double x) {
  using enum Activation::Kind;
  const double gate = std::clamp(x / 6 + 0.5, 0.0, 1.0);
  switch (activation.kind) {
    case kNone:
      return x;
    case kClamp:
      return std::clamp<double>(x, activation.low, activation.high);
    case kLeakyRelu:
      return x < 0 ? x * activation.low : x;
    case kGelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case kTanhGelu:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case kSilu:
      return x / (1 + std::exp(-x));
    case kSigmoid:
      return 1 / (1 + std::exp(-x));
    case kHardSwish:
      return x * gate;
    case kHardSigmoid:
      return gate;
  }
  return NAN;
}

TEST_F(Steps, CodesAreRoundedAndClampedAndNanIsReported) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    for (const int highest : {15, 255}) {
      std::vector<float> x = normal(3 * size, 100);
      x[0] = INFINITY;
      x[1] = -1e30F;
      const std::vector<float> factors(size, 0.5F);
      std::vector<uint8_t> codes(x.size() + 1, 77);
      std::atomic<bool> has_nan = false;
      const Output out = {.rows = {0, size},
                          .stride = size,
                          .codes = {codes.data(), factors.data(), 9, highest, &has_nan}};
      set.apply_epilogue({x.data(), size}, 3, out);
      for (size_t i = 0; i < x.size(); ++i)
        ASSERT_NEAR(codes[i], std::clamp<double>(x[i] * 0.5 + 9, 0, highest), 0.5001) << i;
      EXPECT_EQ(codes.back(), 77);
      EXPECT_FALSE(has_nan);
      for (int64_t i = 0; i < size; ++i) {
        const float value = std::exchange(x[size + i], NAN);
        set.apply_epilogue({x.data(), size}, 3, out);
        ASSERT_TRUE(has_nan.exchange(false)) << i;
        x[size + i] = value;
      }
    }
  });
}

TEST_F(Steps, MaxOfCodes) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    std::vector<uint8_t> x;
    for (const float value : normal(5 * size)) x.push_back(std::bit_cast<uint32_t>(value));
    std::vector<uint8_t> y(2 * size + 1);
    set.max_of_codes(x.data(), std::array{size, 2 * size}, std::array{-size, 2 * size}, size,
                     y.data());
    for (int64_t i = 0; i < 2 * size; ++i) EXPECT_EQ(y[i], std::max(x[i], x[3 * size + i]));
    EXPECT_EQ(y.back(), 0);
  });
}

TEST_F(Steps, EachActivationComesBeforeOrAfterTheResidual) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    for (int i = 0; i < 2 * (1 + static_cast<int>(Activation::Kind::kHardSigmoid)); ++i) {
      std::vector<float> x = normal(5 * size, 4);
      x[0] = NAN;
      x[1] = 500;
      x[2] = -500;
      const std::vector<float> residual = normal(5 * size);
      const Epilogue epilogue = {
          nullptr, residual.data(), {static_cast<Activation::Kind>(i / 2), -0.25F, 3}, i % 2 == 1};
      std::vector<float> y = x;
      set.apply_epilogue({y.data(), size}, 5,
                         {.rows = {0, size}, .y = y.data(), .stride = size, .epilogue = epilogue});
      EXPECT_TRUE(std::isnan(y[0])) << i;
      for (size_t j = 1; j < y.size(); ++j) {
        const double exact = epilogue.adds_residual_last
                                 ? activated(epilogue.activation, x[j]) + residual[j]
                                 : activated(epilogue.activation, x[j] + residual[j]);
        ASSERT_NEAR(y[j], exact, 1e-6 * (1 + std::abs(exact))) << "case " << i << " at " << x[j];
      }
    }
  });
}

TEST_F(Steps, AResidualMayBeCodes) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    const std::vector<float> x = normal(3 * size, 100);
    const std::vector<float> steps = normal(size);
    std::vector<uint8_t> codes;
    for (const float value : normal(3 * size)) codes.push_back(std::bit_cast<uint32_t>(value));
    for (const bool is_last : {false, true}) {
      std::vector<float> y(x.size());
      Output out = {.rows = {0, size}, .y = y.data(), .stride = size};
      out.epilogue = {.activation = {Activation::Kind::kClamp, 0, INFINITY},
                      .adds_residual_last = is_last,
                      .code_residual = {codes.data(), steps.data(), 100}};
      set.apply_epilogue({&x[size + 1], size}, 2, out.narrowed({1, size}, 1));
      for (int64_t i = size; i < 3 * size; ++i) {
        const double skip = (codes[i] - 100.0) * steps[i % size];
        const double exact = is_last ? std::max(0.0F, x[i]) + skip : std::max(0.0, x[i] + skip);
        ASSERT_NEAR(y[i], i % size == 0 ? 0 : exact, 1e-4) << i;
      }
    }
  });
}

TEST_F(Steps, SigmoidKeepsItsRelativePrecisionInTheTail) {
  std::vector<float> x;
  for (int i = -8000; i < 8000; ++i) x.push_back(static_cast<float>(i) / 100);
  x.insert(x.end(), {-3e38F, 3e38F});
  const int64_t size = std::ssize(x);
  for (const KernelSet& set : supported_kernel_sets()) {
    for (const Activation::Kind kind : {Activation::Kind::kSigmoid, Activation::Kind::kSilu}) {
      std::vector<float> y(size);
      set.apply_epilogue({x.data()}, 1,
                         {.rows = {0, size}, .y = y.data(), .epilogue = {.activation = {kind}}});
      for (int64_t i = 0; i < size; ++i) {
        const double exact = activated({kind}, x[i]);
        // Rounding the exponent costs an error that grows with it.
        const double error = 1e-6 + 1e-7 * std::clamp(-x[i], 0.0F, 80.0F);
        ASSERT_NEAR(y[i], exact, error * std::abs(exact)) << set.name << " at " << x[i];
      }
    }
  }
}

TEST_F(Steps, BatchNormFoldsIntoScalesAndBias) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    const std::vector<float> parts = normal(5 * size);
    std::vector<float> variance = normal(size);
    for (float& value : variance) value *= value;
    for (const bool is_affine : {false, true}) {
      const BatchNorm norm = {&parts[2 * size], variance.data(),
                              is_affine ? &parts[3 * size] : nullptr,
                              is_affine ? &parts[4 * size] : nullptr, 0.25F};
      std::vector<float> folded = parts;
      set.fold_batch_norm(norm, std::span(folded).first(size), &folded[size]);
      for (int64_t i = 0; i < size; ++i) {
        const double factor = (is_affine ? norm.weight[i] : 1) / std::sqrt(variance[i] + 0.25);
        EXPECT_NEAR(folded[i], parts[i] * factor, 4e-6);
        EXPECT_NEAR(folded[size + i],
                    (parts[size + i] - norm.mean[i]) * factor + (is_affine ? norm.bias[i] : 0),
                    4e-6);
      }
      EXPECT_EQ(folded[2 * size], parts[2 * size]);
    }
  });
}

TEST_F(Steps, Hadamard) {
  for (const KernelSet& set : supported_kernel_sets()) {
    for (unsigned block = 1; block <= 512; block *= 2) {
      const int64_t size = 3 * int64_t{block};
      const std::vector<float> x = normal(2 * size);
      const std::vector<float> scales = normal(size);
      std::vector<float> y(x.size());
      set.hadamard(x.data(), 2, size, scales.data(), block, y.data());
      for (unsigned i = 0; i < y.size(); ++i) {
        double exact = 0;
        for (unsigned j = i - i % block; j < i - i % block + block; ++j)
          exact +=
              (std::popcount(i & j & (block - 1)) % 2 == 0 ? 1.0 : -1.0) * x[j] * scales[j % size];
        ASSERT_NEAR(y[i], exact / std::sqrt(block), 2e-6) << set.name << ", block " << block;
      }
    }
  }
}

TEST_F(Steps, Pooling) {
  for_each_case([&](const KernelSet& set, int64_t channels) {
    constexpr int64_t kWidth = 19;
    std::vector<float> x = normal(kWidth * channels);
    std::vector<float> y(10 * channels);
    set.sum_rows(x.data(), kWidth, channels, 0.5F, y.data());
    for (int64_t c = 0; c < channels; ++c) {
      double sum = 0;
      for (int64_t pixel = 0; pixel < kWidth; ++pixel) sum += x[pixel * channels + c];
      EXPECT_NEAR(y[c], sum / 2, 2e-6);
    }
    x[0] = NAN;
    const Windows::Line line = {x.data()};
    set.pool_floats({{&line, 1}, kWidth, channels, 10, /*taps=*/3, /*stride=*/2, /*padding=*/1},
                    {.takes_max = true},
                    {.rows = {0, channels}, .y = y.data(), .stride = channels});
    EXPECT_TRUE(std::isnan(y[0]));
    for (int64_t i = 1; i < std::ssize(y); ++i) {
      const auto at = [&](int64_t tap) {
        return x[std::clamp<int64_t>(i / channels * 2 + tap, 0, kWidth - 1) * channels +
                 i % channels];
      };
      EXPECT_EQ(y[i], std::max({at(-1), at(0), at(1)}));
    }
  });
}

TEST_F(Steps, PoolingOfCodesAndOfTheirLevels) {
  for_each_case([&](const KernelSet& set, int64_t channels) {
    constexpr int64_t kWidth = 19;
    constexpr int kZeroPoint = 77;
    std::vector<uint8_t> codes;
    std::vector<float> levels;
    for (const float value : normal(2 * kWidth * channels))
      levels.push_back(
          static_cast<float>(codes.emplace_back(std::bit_cast<uint32_t>(value)) - kZeroPoint));
    const std::vector<float> steps = normal(channels);
    for (const Pooling pooling :
         {Pooling{true, 0, kZeroPoint}, {false, 0, kZeroPoint}, {false, 9, kZeroPoint}}) {
      const auto pooled = [&]<typename Value>(const auto& kernel, const std::vector<Value>& x) {
        const std::array<typename WindowsOf<Value>::Line, 2> lines = {
            {{x.data()}, {&x[kWidth * channels]}}};
        std::vector<float> y(10 * channels);
        kernel(
            {lines, kWidth, channels, 10, /*taps=*/3, /*stride=*/2, /*padding=*/1}, pooling,
            {.rows = {0, channels}, .y = y.data(), .stride = channels, .epilogue = {steps.data()}});
        return y;
      };
      const std::vector<float> y = pooled(set.pool_codes, codes);
      EXPECT_EQ(y, pooled(set.pool_floats, levels));
      for (int64_t i = 0; i < std::ssize(y); ++i) {
        std::vector<double> window;
        for (int64_t pixel = 0; pixel < 2 * kWidth; ++pixel) {
          if (std::abs(pixel % kWidth - i / channels * 2) <= 1)
            window.push_back(levels[pixel * channels + i % channels]);
        }
        const auto divisor =
            static_cast<double>(pooling.divisor > 0 ? pooling.divisor : std::ssize(window));
        const double exact = pooling.takes_max
                                 ? std::ranges::max(window)
                                 : std::reduce(window.begin(), window.end()) / divisor;
        ASSERT_NEAR(y[i], exact * steps[i % channels], 2e-4) << i;
      }
    }
  });
}

/// Returns `attention`'s outputs, for queries, keys and values that each lie in one piece.
std::vector<float> attend_with(const AttentionKernels& attention, const Queries& queries,
                               const Memory& heads) {
  struct alignas(kLineBytes) Line {
    std::array<float, kLineLanes> floats;
  };
  const int64_t size = heads.size;
  PackedMemory memory = {nullptr, heads.length, size};
  std::vector<Line> lines(divide_up(memory.floats(), kLineLanes));
  memory.data = reinterpret_cast<float*>(lines.data());
  std::fill_n(memory.data, memory.floats(), NAN);
  attention.pack({heads.keys, size}, {heads.values, size}, memory);
  std::vector<float> scratch(memory.scratch_floats(), NAN);
  std::vector<float> y(queries.count * size);
  attention.attend(queries, memory, scratch.data(), {y.data(), size});
  return y;
}

TEST_F(Steps, AttendManyEqualsOneQueryAtATime) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    constexpr int64_t kCount = 13;
    for (const auto& [length, causal_length] :
         {std::pair<int64_t, int64_t>{1, 0}, {45, 0}, {45, 30}, {301, 0}, {301, 250}, {900, 0}}) {
      const std::vector<float> x = normal(kCount * size, 2);
      const std::vector<float> keys = normal(length * size);
      const std::vector<float> values = normal(length * size);
      const int64_t unmasked = causal_length > 0 ? length : length - length / 3;
      std::vector<float> mask(length, -INFINITY);
      std::fill_n(mask.begin(), unmasked, 0.0F);
      const Queries queries = {{x.data(), size},
                               kCount,
                               1 / std::sqrt(static_cast<float>(size)),
                               {causal_length > 0 ? nullptr : mask.data(), 0},
                               causal_length};
      const Memory heads = {keys.data(), values.data(), length, size};
      const std::vector<float> exact = attend_with(set.float_attention, queries, heads);
      const std::vector<float> rounded = attend_with(set.int16_attention, queries, heads);
      for (int64_t i = 0; i < kCount; ++i) {
        std::vector<float> expected(size);
        std::vector<float> scores(length);
        set.attend(&x[i * size], 1,
                   {keys.data(), values.data(), queries.keys_seen(i, unmasked), size},
                   scores.data(), expected.data());
        for (int64_t j = 0; j < size; ++j) {
          ASSERT_NEAR(exact[i * size + j], expected[j], 1e-5);
          ASSERT_NEAR(rounded[i * size + j], expected[j], 2e-3);
        }
      }
    }
  });
}

TEST_F(Steps, AttentionTakesExtremeOperands) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    constexpr int64_t kLength = 600;
    // Equal elements give the largest integer sums. The queries are such, zero, masked and NaN.
    const std::vector<float> memory(kLength * size, -1e6F);
    std::vector<float> x(4 * size, 1e-3F);
    std::fill_n(&x[size], size, 0.0F);
    x.back() = NAN;
    std::vector<float> mask(4 * kLength);
    std::fill_n(&mask[2 * kLength], kLength, -INFINITY);
    for (const AttentionKernels& attention : {set.float_attention, set.int16_attention}) {
      const std::vector<float> y =
          attend_with(attention, {{x.data(), size}, 4, 1, {mask.data(), kLength}},
                      {memory.data(), memory.data(), kLength, size});
      EXPECT_NEAR(y[0], -1e6, 1e3);
      EXPECT_NEAR(y[size], -1e6, 1e3);
      EXPECT_EQ(y[2 * size], 0);
      EXPECT_TRUE(std::isnan(y[3 * size]));
    }
  });
}

TEST_F(Steps, Int16IsOnlyForHeadsThatItKeepsAccurate) {
  constexpr int64_t kLength = 131;
  constexpr int64_t kSize = 34;
  for (const KernelSet& set : supported_kernel_sets()) {
    const auto suits = [&](size_t operand, float factor) {
      std::array rows = {normal(kLength * kSize), normal(kLength * kSize), normal(kLength * kSize)};
      for (float& value : std::span(rows[operand]).last(kSize)) value *= factor;
      return set.suits_int16({{rows[0].data(), kSize}, kLength, 0.2F}, {rows[1].data(), kSize},
                             {rows[2].data(), kSize}, {nullptr, kLength, kSize});
    };
    for (size_t operand = 0; operand < 3; ++operand) {
#ifdef __x86_64__
      EXPECT_TRUE(suits(operand, 3)) << set.name;
#endif
      for (const float factor : {200.0F, 1e25F, NAN}) EXPECT_FALSE(suits(operand, factor));
    }
    EXPECT_FALSE(suits(2, 0.01F));
  }
}

TEST_F(Steps, RotatePairs) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    const int64_t half = size / 2;
    const std::vector<float> x = normal(size);
    const std::vector<float> cos = normal(half);
    const std::vector<float> sin = normal(half);
    std::vector<float> y = x;
    set.rotate_pairs(y, cos.data(), sin.data());
    for (int64_t i = 0; i < half; ++i) {
      EXPECT_NEAR(y[i], double{x[i]} * cos[i] - double{x[half + i]} * sin[i], 2e-6);
      EXPECT_NEAR(y[half + i], double{x[half + i]} * cos[i] + double{x[i]} * sin[i], 2e-6);
    }
  });
}

TEST_F(Steps, SiluProduct) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    std::vector<float> x = normal(size, 50);
    x[0] = NAN;
    const std::vector<float> other = normal(size);
    std::vector<float> y = x;
    set.silu_product(y, other.data());
    EXPECT_TRUE(std::isnan(y[0]));
    for (int64_t i = 1; i < size; ++i) {
      const double exact = x[i] / (1 + std::exp(-double{x[i]})) * other[i];
      EXPECT_NEAR(y[i], exact, (1e-6 + 1e-7 * std::abs(x[i])) * std::abs(exact) + 1e-30);
    }
  });
}

TEST_F(Steps, AQuantizedCacheIsWithinHalfAStepAndAttendsAsItsFloatsDo) {
  for_each_case([&](const KernelSet& set, int64_t half) {
    for (const auto& [bits, length] :
         {std::pair<int, int64_t>{8, 1}, {8, 145}, {4, 16}, {4, 145}}) {
      constexpr int64_t kCount = 5;
      const CacheRow row = {2 * half, bits};
      std::vector<float> exact = normal(2 * length * row.size);
      std::fill_n(exact.begin(), row.size, 0.0F);
      std::vector<uint8_t> rows(2 * length * row.bytes());
      for (int64_t t = 0; t < 2 * length; ++t)
        row.encode(&exact[t * row.size], &rows[t * row.bytes()]);
      std::vector<float> floats(exact.size(), NAN);
      set.decode_cache_rows(row, rows.data(), 2 * length, floats.data());
      for (int64_t first = 0; first < std::ssize(exact); first += row.size) {
        const auto [least, most] = std::ranges::minmax(std::span(&exact[first], row.size));
        const float half_step = std::max(-least, most) / static_cast<float>((1 << bits) - 1);
        for (int64_t i = first; i < first + row.size; ++i)
          ASSERT_NEAR(floats[i], exact[i], 1.001 * half_step);
      }
      const std::vector<float> queries = normal(kCount * row.size, 3);
      const QuantizedMemory memory = {rows.data(), &rows[length * row.bytes()], length, row};
      std::vector<float> scratch(memory.scratch_floats(kCount));
      std::vector<float> y(queries.size(), NAN);
      std::vector<float> expected(queries.size());
      set.attend_quantized(queries.data(), kCount, memory, scratch.data(), y.data());
      set.attend(queries.data(), kCount,
                 {floats.data(), &floats[length * row.size], length, row.size}, scratch.data(),
                 expected.data());
      for (size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y[i], expected[i], 1e-5);
    }
  });
}

TEST_F(Steps, Attend) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    for (const int64_t length : {1, 16, 45}) {
      constexpr int64_t kCount = 3;
      const std::vector<float> queries = normal(kCount * size, 3);
      const std::vector<float> keys = normal(length * size);
      const std::vector<float> values = normal(length * size);
      std::vector<float> scores(kCount * length);
      std::vector<float> y(kCount * size, NAN);
      set.attend(queries.data(), kCount, {keys.data(), values.data(), length, size}, scores.data(),
                 y.data());
      for (int64_t first = 0; first < kCount * size; first += size) {
        std::vector<double> sums(size);
        double total = 0;
        for (int64_t t = 0; t < length; ++t) {
          const double share =
              std::exp(dot(&queries[first], &keys[t * size], size) / std::sqrt(size));
          total += share;
          for (int64_t i = 0; i < size; ++i) sums[i] += share * values[t * size + i];
        }
        for (int64_t i = 0; i < size; ++i) EXPECT_NEAR(y[first + i], sums[i] / total, 1e-5);
      }
    }
  });
}

}  // namespace
}  // namespace torchsmash::kernels
