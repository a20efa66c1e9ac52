// The kernels that read no weight, against double precision.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/cpu/matmul.h"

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
      EXPECT_NEAR(y[i], exact, 1e-6 * std::abs(exact) + 1e-30);
    }
  });
}

TEST_F(Steps, Attend) {
  for_each_case([&](const KernelSet& set, int64_t size) {
    for (const int64_t length : {1, 16, 45}) {
      const std::vector<float> query = normal(size, 3);
      const std::vector<float> keys = normal(length * size);
      const std::vector<float> values = normal(length * size);
      std::vector<double> sums(size);
      double total = 0;
      for (int64_t t = 0; t < length; ++t) {
        const double share = std::exp(dot(query.data(), &keys[t * size], size) / std::sqrt(size));
        total += share;
        for (int64_t i = 0; i < size; ++i) sums[i] += share * values[t * size + i];
      }
      std::vector<float> scores(length);
      std::vector<float> y(size);
      set.attend(query.data(), {keys.data(), values.data(), length, size}, scores.data(), y.data());
      for (int64_t i = 0; i < size; ++i) EXPECT_NEAR(y[i], sums[i] / total, 1e-5);
    }
  });
}

}  // namespace
}  // namespace torchsmash::kernels
