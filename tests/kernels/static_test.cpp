// The GEMM for inputs that are quantized statically or per token, against double precision.
#include "tests/kernels/random_matrix.h"

namespace torchsmash::kernels {
namespace {

/// `x` has the inputs `stride` apart, with any bytes between them.
void check_static_product(const Matrix& matrix, const std::vector<uint8_t>& x, int64_t stride,
                          Range rows, int64_t tiles, int zero_point) {
  const PanelLayout& layout = matrix.panels.layout;
  const int64_t count = std::ssize(x) / stride;
  const int64_t width = rows.end - rows.begin;
  std::vector<Line> scratch(tiles * static_tile_bytes(layout) / sizeof(Line));
  std::vector<float> steps(count, 1);
  const bool is_per_token = zero_point == kTokenZeroPoint;
  for (int64_t i = 0; is_per_token && i < count; ++i)
    steps[i] = std::ldexp(1.0F, static_cast<int>(i % 7) - 3);
  for (const KernelSet& set : supported_kernel_sets()) {
    std::vector<float> y(count * width + 1, kPoison);
    set.matmul_static(matrix.panels,
                      {.x = x.data(),
                       .count = count,
                       .stride = stride,
                       .step = 0.25F,
                       .zero_point = zero_point,
                       .steps = is_per_token ? steps.data() : nullptr},
                      {rows, nullptr, y.data(), width},
                      {std::as_writable_bytes(std::span(scratch))});
    ASSERT_EQ(y.back(), kPoison);
    for (int64_t i = 0; i < count * width; ++i) {
      double exact = 0;
      for (int64_t c = 0; c < layout.columns; ++c) {
        exact += matrix.values[(rows.begin + i % width) * layout.columns + c] * 0.25 *
                 steps[i / width] * (x[i / width * stride + c] - zero_point);
      }
      ASSERT_NEAR(y[i], exact, 0x1p-22 * std::abs(exact))
          << set.name << ", " << layout.bits << " bits, " << layout.columns << " columns";
    }
  }
}

/// Makes each input the one with the largest or the smallest sum for some row.
void aim_at_rows(const Matrix& matrix, std::vector<uint8_t>& x, int64_t stride) {
  const PanelLayout& layout = matrix.panels.layout;
  for (int64_t i = 0; i < std::ssize(x) / stride; ++i) {
    for (int64_t c = 0; c < layout.columns; ++c) {
      const bool is_positive = matrix.values[i / 2 % layout.rows * layout.columns + c] > 0;
      x[i * stride + c] = is_positive == (i % 2 == 0) ? 255 : 0;
    }
  }
}

TEST(StaticMatmul, SumsExactlyAndNeverSaturates) {
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  const auto one_of = [&](std::initializer_list<int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < 560 && !HasFatalFailure(); ++trial) {
    const int64_t rows = one_of({1, 16, 24, 48, 64, 70, 200});
    const int64_t columns = one_of({3, 4, 12, 27, 32, 36, 147, 576});
    PanelLayout layout = {.rows = rows, .columns = columns, .group_size = columns};
    layout.bits = layout.block() == kShortBlock ? 4 + trial % 2 * 4 : 2 + trial % 7;
    layout.center = 1 << (layout.bits - 1);
    ASSERT_TRUE(supports_static(layout));
    const bool is_extreme = trial % 5 == 0;
    const int64_t stride = round_up(columns, 4);
    std::vector<uint8_t> x(one_of({1, 2, 5, 7, 24, 51}) * stride);
    for (uint8_t& code : x) code = is_extreme ? 255 : random();
    const auto first = static_cast<int64_t>(trial % 3 == 0 ? random() % rows : 0);
    const Matrix matrix(layout, random, is_extreme);
    if (trial % 5 > 2) aim_at_rows(matrix, x, stride);
    check_static_product(matrix, x, stride, {first, rows}, one_of({1, 3}),
                         static_cast<int>(one_of({0, 100, kTokenZeroPoint, 255})));
  }
}

/// Multiplies in two calls, of which the second reads the tiles of the first and not the weight.
void multiply_in_pieces(const KernelSet& set, const Matrix& matrix, const std::vector<uint8_t>& x,
                        const Output& out) {
  const PanelLayout& layout = matrix.panels.layout;
  std::vector<Line> lines(divide_up(layout.rows, kStaticTileRows) * static_tile_bytes(layout) /
                          sizeof(Line));
  const std::span tiles = std::as_writable_bytes(std::span(lines));
  StaticInputs inputs = {
      .x = x.data(), .count = 5, .stride = layout.columns, .step = 0x1p-10F, .zero_point = 128};
  set.matmul_static(matrix.panels, inputs, out, {tiles});
  inputs.x += 5 * layout.columns;
  inputs.count = std::ssize(x) / layout.columns - 5;
  std::vector<Line> zeros(divide_up(layout.total_bytes(), sizeof(Line)));
  set.matmul_static({layout, zeros[0].bytes.data()}, inputs, out.narrowed(out.rows, 5),
                    {tiles, /*are_filled=*/true});
}

TEST(StaticMatmul, ClampsToFloatsOrWideCodesAndReusesItsTiles) {
  constexpr int64_t kCount = 61;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (const auto& [rows, columns, bits] : {std::array{24, 16, 8}, {112, 96, 7}, {70, 64, 6}}) {
    const Matrix matrix({.bits = bits,
                         .rows = rows,
                         .columns = columns,
                         .group_size = columns,
                         .center = 1 << (bits - 1)},
                        random);
    std::vector<uint8_t> x(kCount * columns);
    for (uint8_t& code : x) code = random();
    std::vector<float> bias = normal(rows, random);
    const std::vector<float> factors(rows, kHighestWideCode / 2.0F);
    for (const KernelSet& set : supported_kernel_sets()) {
      std::vector<float> y(kCount * rows + 1, kPoison);
      std::vector<uint16_t> codes(y.size(), 7);
      std::atomic<bool> has_nan = false;
      Output out = {{0, rows}, bias.data(), y.data(), rows};
      out.epilogue.activation = {Activation::Kind::kClamp, 0, 2};
      multiply_in_pieces(set, matrix, x, out);
      out.y = nullptr;
      out.codes = {reinterpret_cast<uint8_t*>(codes.data()), factors.data(), 0, kHighestWideCode,
                   &has_nan};
      multiply_in_pieces(set, matrix, x, out);
      EXPECT_TRUE(y.back() == kPoison && codes.back() == 7 && !has_nan);
      for (int64_t i = 0; i < kCount * rows; ++i) {
        double exact = bias[i % rows];
        for (int64_t c = 0; c < columns; ++c)
          exact +=
              matrix.values[i % rows * columns + c] * 0x1p-10 * (x[i / rows * columns + c] - 128);
        ASSERT_NEAR(y[i], std::clamp(exact, 0.0, 2.0), 2e-6) << set.name;
        ASSERT_NEAR(codes[i], std::clamp(exact, 0.0, 2.0) * factors[0], 0.53) << set.name;
      }
      const float kept = std::exchange(bias[3], NAN);
      multiply_in_pieces(set, matrix, x, out);
      EXPECT_TRUE(has_nan) << set.name;
      bias[3] = kept;
    }
  }
}

TEST(RoundToken, GivesTheNearestCodesAndKeepsNonFiniteValuesInTheStep) {
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (const KernelSet& set : supported_kernel_sets()) {
    for (const int size : {1, 5, 64, 100, 777}) {
      SCOPED_TRACE(std::string(set.name) + ", " + std::to_string(size));
      std::vector<float> x(size);
      std::vector<uint8_t> codes(size + 1, 7);
      EXPECT_EQ(set.round_token(x, codes.data()), 0);
      EXPECT_EQ(std::ranges::count(codes, kTokenZeroPoint), size);

      for (float& value : x) value = std::normal_distribution<float>()(random);
      const double step = set.round_token(x, codes.data());
      const double peak = std::abs(std::ranges::max(x, {}, [](float v) { return std::abs(v); }));
      EXPECT_NEAR(step * 127, peak, 1e-6 * peak);
      for (int i = 0; i < size; ++i) EXPECT_NEAR(codes[i] - kTokenZeroPoint, x[i] / step, 0.5001);
      EXPECT_EQ(codes.back(), 7);

      for (const float bad : {NAN, -INFINITY}) {
        x[size / 2] = bad;
        EXPECT_FALSE(std::isfinite(set.round_token(x, codes.data())));
      }
    }
  }
}

}  // namespace
}  // namespace torchsmash::kernels
