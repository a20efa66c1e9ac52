#include <gtest/gtest.h>

#include <cmath>
#include <iostream>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "tests/kernels/random_matrix.h"

namespace torchsmash::kernels {
namespace {

/// Returns the `peak` that `RoundedBlock` describes, for a block that is padded with zeros.
float peak_of(const PanelLayout& layout, std::array<float, kLongBlock> x) {
  const int bits = layout.level_bits();
  float peak = 0;
  for (int i = 0; i < kLongBlock; ++i) {
    peak = std::max(
        {peak, std::abs(x[i]), bits == 8 ? std::abs(x[i] + x[i ^ 1]) * (127.0F / 126) : 0});
  }
  if (bits < 5 || bits == 8) return peak;
  std::array<float, kLongBlock> sizes = {};
  std::ranges::transform(x, sizes.begin(), [](float value) { return std::abs(value); });
  const int length = bits == 7 ? kLongBlock / 2 : kLongBlock;
  const float limit = bits == 7 ? 254 : std::ldexp(1.0F, 15 - bits);
  for (int first = 0; first < kLongBlock; first += length) {
    for (int half = length / 2; half >= 4; half /= 2) {
      for (int i = first; i < first + half; ++i) {
        x[i] += x[i + half];
        sizes[i] += sizes[i + half];
      }
    }
    for (const int i : {first, first + 2}) {
      const float twice = sizes[i] + sizes[i + 1] + std::abs(x[i] + x[i + 1]);
      peak = std::max(peak, twice * (127 / (2 * limit)));
    }
  }
  return peak;
}

/// The inputs as `RoundedBlock` says that they are rounded.
std::vector<double> rounded_values(const PanelLayout& layout, const std::vector<float>& x) {
  std::vector<double> rounded(x.size());
  for (int64_t begin = 0, end = 0; begin < std::ssize(x); begin = end) {
    const int64_t column = begin % layout.columns;
    end = begin + std::min({int64_t{layout.block()}, layout.columns - column,
                            layout.group_size - column % layout.group_size});
    std::array<float, kLongBlock> block = {};
    std::copy(x.begin() + begin, x.begin() + end, block.begin());
    const float peak = peak_of(layout, block);
    const auto scale = std::bit_cast<float>(std::bit_cast<uint32_t>(peak / 127) & ~3U);
    for (int64_t i = begin; i < end && peak > 0; ++i) {
      rounded[i] = double{std::nearbyint(x[i] * (127 / peak))} * scale;
    }
  }
  return rounded;
}

void multiply(const KernelSet& set, bool int8, const Panels& weight, const std::vector<float>& x,
              const Output& out) {
  const PanelLayout& layout = weight.layout;
  const int64_t count = std::ssize(x) / layout.columns;
  if (skips_columns(layout, int8, count) && out.parts == 1) {
    std::vector<float> share(out.rows.end - out.rows.begin);
    multiply(set, int8, weight, x, {out.rows, out.bias, out.y, out.stride, 0, 2});
    multiply(set, int8, weight, x, {out.rows, nullptr, share.data(), out.stride, 1, 2});
    std::transform(share.begin(), share.end(), out.y, out.y, std::plus());
    return;
  }
  if (!int8) {
    std::vector<float> padded(count * padded_row_floats(layout), NAN);
    pad_activations(layout, x.data(), count, padded.data(), padded_row_floats(layout));
    return set.matmul_float(weight, padded.data(), count, out);
  }
  std::vector<std::byte> rounded(count * rounded_row_bytes(layout));
  for (int64_t i = 0; i < count; ++i) {
    set.round_activations(layout, &x[i * layout.columns], /*step=*/0, /*shift=*/0,
                          &rounded[i * rounded_row_bytes(layout)]);
  }
  set.matmul_int8(weight, {rounded.data(), count}, out);
}

void check_product(const KernelSet& set, bool int8, const Matrix& matrix,
                   const std::vector<float>& x, Range rows, const std::vector<float>& bias) {
  const PanelLayout& layout = matrix.panels.layout;
  const int64_t count = std::ssize(x) / layout.columns;
  const int64_t width = rows.end - rows.begin;
  const int64_t stride = width + 2;  // A poisoned guard on each side.
  std::vector<float> y(count * stride, kPoison);
  multiply(set, int8, matrix.panels, x,
           {rows, bias.empty() ? nullptr : bias.data(), &y[1], stride});

  const std::vector<double> inputs =
      int8 ? rounded_values(layout, x) : std::vector<double>(x.begin(), x.end());
  // Each addition into a float total can lose half an epsilon of all that it holds.
  const int64_t additions = int8 ? 2 * layout.padded_columns() / layout.block() : layout.columns;
  const double unit =
      static_cast<double>(additions + 4) * std::numeric_limits<float>::epsilon() / 2;
  for (int64_t i = 0; i < count; ++i) {
    ASSERT_EQ(y[i * stride], kPoison);
    ASSERT_EQ(y[i * stride + width + 1], kPoison);
    for (int64_t r = 0; r < width; ++r) {
      double exact = bias.empty() ? 0 : bias[r];
      double size = std::abs(exact);
      for (int64_t c = 0; c < layout.columns; ++c) {
        const int64_t at = (rows.begin + r) * layout.columns + c;
        exact += matrix.values[at] * inputs[i * layout.columns + c];
        size += matrix.sizes[at] * std::abs(inputs[i * layout.columns + c]);
      }
      ASSERT_NEAR(y[i * stride + 1 + r], exact, unit * size)
          << set.name << (int8 ? " int8" : " float") << ", input " << i << " of " << count
          << ", row " << rows.begin + r << " of " << layout.rows << " x " << layout.columns
          << ", groups of " << layout.group_size;
    }
  }
}

void check_all_kernels(const Matrix& matrix, const std::vector<float>& x, Range rows,
                       const std::vector<float>& bias) {
  for (const KernelSet& set : supported_kernel_sets()) {
    check_product(set, false, matrix, x, rows, bias);
    if (supports_int8(matrix.panels.layout)) check_product(set, true, matrix, x, rows, bias);
  }
}

struct Format {
  const char* name;
  PanelLayout layout;
};

void PrintTo(const Format& format, std::ostream* out) { *out << format.name; }

constexpr Format kFormats[] = {
    {"Bits2", {.bits = 2, .center = 2}},
    {"Bits3", {.bits = 3, .levels = Levels::kZeroPoint}},
    {"Bits4", {.center = 8}},
    {"Bits4WithZeroPoints", {.levels = Levels::kZeroPoint}},
    {"Bits4WithOffsets", {.levels = Levels::kOffset}},
    {"Bits5", {.bits = 5, .center = 16}},
    {"Bits6", {.bits = 6, .center = 32}},
    {"Bits7", {.bits = 7, .center = 64}},
    {"Bits8", {.bits = 8, .center = 128}},
    {"Bits8WithWideScales", {.bits = 8, .levels = Levels::kZeroPoint, .float32_scales = true}},
    {"IntegerTable",
     {.levels = Levels::kTable,
      .table = {-128, -100, -81, -60, -47, -30, -22, -9, 0, 11, 24, 37, 55, 70, 99, 127}}},
    {"FloatTable",
     {.levels = Levels::kTable,
      .table = {-1, -.7F, -.5F, -.4F, -.3F, -.2F, -.1F, 0, .08F, .16F, .25F, .3F, .4F, .6F, .7F,
                1}}},
    {"Trellis2", trellis_layout(2)},
    {"Trellis3", trellis_layout(3)},
    {"Trellis4", trellis_layout(4)},
    {"Trellis5", trellis_layout(5)},
    {"Float16", {.cell = Cell::kFloat16}},
    {"BFloat16", {.cell = Cell::kBFloat16}},
    {"Float32", {.cell = Cell::kFloat32}},
    {"MaskedBits3", {.bits = 3, .order = Order::kMasked, .levels = Levels::kOffset}},
    {"MaskedBits8", {.bits = 8, .order = Order::kMasked, .levels = Levels::kOffset}},
    {"MaskedTable", {.order = Order::kMasked, .levels = Levels::kTable, .table = {-3, 1, .5F, 7}}},
    {"SqueezedFloat16", {.cell = Cell::kFloat16, .order = Order::kMasked}},
    {"SqueezedBFloat16", {.cell = Cell::kBFloat16, .order = Order::kMasked}},
    {"SqueezedFloat32", {.cell = Cell::kFloat32, .order = Order::kMasked}},
    {"PairsOfBits4", {.order = Order::kTwoOfFour, .center = 8}},
    {"PairsOfBits4WithZeroPoints", {.order = Order::kTwoOfFour, .levels = Levels::kZeroPoint}},
    {"PairsOfBits8", {.bits = 8, .order = Order::kTwoOfFour, .center = 128}},
    {"PairsOfFloat16", {.cell = Cell::kFloat16, .order = Order::kTwoOfFour}},
    {"PairsOfFloat32", {.cell = Cell::kFloat32, .order = Order::kTwoOfFour}},
    {"RowsOfBits3", {.bits = 3, .order = Order::kByRow, .levels = Levels::kOffset}},
    {"RowsOfBits8",
     {.bits = 8, .order = Order::kByRow, .levels = Levels::kZeroPoint, .float32_scales = true}},
    {"RowsOfBits4", {.order = Order::kByRow, .center = 8}},
    {"RowsOfFloat16", {.cell = Cell::kFloat16, .order = Order::kByRow}},
    {"ColumnsOfBits4", {.order = Order::kByColumn, .center = 8}},
    {"ColumnsOfBits8", {.bits = 8, .order = Order::kByColumn, .levels = Levels::kZeroPoint}},
    {"ColumnsOfTable",
     {.order = Order::kByColumn, .levels = Levels::kTable, .table = {-128, 5, 0, 127, -9}}},
    {"ColumnsOfFloat16", {.cell = Cell::kFloat16, .order = Order::kByColumn}},
    {"ColumnsOfFloat32", {.cell = Cell::kFloat32, .order = Order::kByColumn}},
};

class MatmulTest : public ::testing::TestWithParam<Format> {
 protected:
  static PanelLayout shaped(int64_t rows, int64_t columns, int64_t group_size) {
    PanelLayout layout = GetParam().layout;
    layout.rows = rows;
    layout.columns = columns;
    layout.kept = rows * columns;
    layout.group_size = layout.has_codes() ? std::min(group_size, columns) : columns;
    if (layout.block() == kShortBlock) {
      layout.bits = layout.bits <= 4 ? 4 : 8;
      if (layout.order == Order::kTwoOfFour) layout.order = Order::kDense;
    }
    const bool may_be_wide = !layout.has_codes() && columns % kLineLanes == 0;
    if (layout.is_by_row() && layout.row_bytes() > kMaxByRowBytes && !may_be_wide)
      layout.order = Order::kDense;
    return layout;
  }

  // NOLINTNEXTLINE(bugprone-random-generator-seed): the cases must repeat.
  std::mt19937 random{1};
};

TEST_P(MatmulTest, MatchesDoublePrecisionOnRaggedShapes) {
  const auto one_of = [&](std::initializer_list<int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < 100 && !HasFatalFailure(); ++trial) {
    const int64_t rows = one_of({1, 3, 15, 16, 17, 32, 33, 70});
    const int64_t columns = one_of({1, 3, 8, 9, 27, 31, 32, 33, 64, 129, 200, 576, 1100});
    const Matrix matrix(shaped(rows, columns, one_of({1, 7, 8, 16, 32, 32, 48, 64, 100, 128, 999})),
                        random);
    const int64_t count = one_of({1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 13, 67});
    Range range = {0, rows};
    if (trial % 2 == 1) {
      range.begin = static_cast<int64_t>(random() % rows);
      range.end -= static_cast<int64_t>(random() % (rows - range.begin));
    }
    std::vector<float> x = normal(count * columns, random);
    for (float& value : x) value = random() % 4 < trial % 5U ? 0 : value;
    check_all_kernels(matrix, x, range, normal(trial % 3 == 0 ? 0 : rows, random));
  }
}

TEST_P(MatmulTest, TheLargestCodesAndActivationsDoNotSaturate) {
  const Matrix matrix(shaped(32, 256, 128), random, /*extreme=*/true);
  for (const float value : {1.0F, -1.0F, 0.0F}) {
    for (const size_t count : {1, 5})
      check_all_kernels(matrix, std::vector<float>(count * 256, value), {0, 32}, {});
  }
}

TEST_P(MatmulTest, TakesTallWeightsAndAWholePassOfInputs) {
  const Matrix tall(shaped(4300, 40, 32), random);
  check_all_kernels(tall, normal(40, random), {97, 4299}, normal(4300, random));
  const Matrix matrix(shaped(40, 64, 32), random);
  check_all_kernels(matrix, normal(kInputsPerPass * 64, random), {0, 40}, normal(40, random));
}

TEST_P(MatmulTest, StaticInputsNeedNoHeadroom) {
  const Matrix matrix(shaped(32, 64, 64), random, /*extreme=*/true);
  const PanelLayout& layout = matrix.panels.layout;
  if (!supports_int8(layout) || layout.is_by_column()) return;  // These never get static inputs.
  const std::vector<float> x(64, -128);
  for (const KernelSet& set : supported_kernel_sets()) {
    std::vector<std::byte> rounded(3 * rounded_row_bytes(layout));
    for (int i = 0; i < 3; ++i)
      set.round_activations(layout, x.data(), 1, 0, &rounded[i * rounded_row_bytes(layout)]);
    for (const int64_t count : {1, 3}) {
      std::vector<float> y(count * 32);
      set.matmul_int8(matrix.panels, {rounded.data(), count, /*is_static=*/true},
                      {{0, 32}, nullptr, y.data(), 32});
      for (size_t i = 0; i < y.size(); ++i) {
        const auto total = [&](const std::vector<double>& all) {
          return 128 * std::reduce(&all[i % 32 * 64], &all[i % 32 * 64] + 64);
        };
        ASSERT_NEAR(y[i], -total(matrix.values), 1e-6 * total(matrix.sizes)) << set.name;
      }
    }
  }
}

TEST_P(MatmulTest, TheEpilogueFollowsTheProduct) {
  for (const int64_t columns : {64, 1100}) {
    constexpr int64_t kRows = 45;
    constexpr int64_t kCount = 41;
    const Matrix matrix(shaped(kRows, columns, 999), random);
    const std::vector<float> x = normal(kCount * columns, random);
    const std::vector<float> factors = normal(2 * kRows, random);
    const std::vector<float> residual = normal(kCount * kRows, random);
    const bool int8 = supports_int8(matrix.panels.layout);
    for (const KernelSet& set : supported_kernel_sets()) {
      std::vector<float> sums(residual.size());
      std::vector<float> y(residual.size());
      multiply(set, int8, matrix.panels, x, {{0, kRows}, nullptr, sums.data(), kRows});
      multiply(
          set, int8, matrix.panels, x,
          {.rows = {0, kRows},
           .bias = &factors[kRows],
           .y = y.data(),
           .stride = kRows,
           .epilogue = {factors.data(), residual.data(), {Activation::Kind::kLeakyRelu, 0.5F}}});
      for (size_t i = 0; i < y.size(); ++i) {
        const double scaled = double{sums[i]} * factors[i % kRows];
        const double exact = scaled + factors[kRows + i % kRows] + residual[i];
        ASSERT_NEAR(y[i], exact < 0 ? exact / 2 : exact, 1e-6 * (1 + std::abs(scaled))) << set.name;
      }
    }
  }
}

TEST_P(MatmulTest, DepthwiseMatchesDoublePrecision) {
  constexpr int64_t kChannels = 70;
  constexpr int64_t kWidth = 39;
  for (const auto& [taps, stride, dilation] :
       {std::array{3, 1, 1}, {3, 2, 1}, {5, 1, 1}, {5, 2, 1}, {7, 1, 1}, {4, 3, 2}}) {
    PanelLayout layout = shaped(kChannels, 2 * taps, 7);
    if (layout.is_by_row()) layout.order = Order::kDense;
    const Matrix matrix(layout, random);
    const int64_t outputs = (kWidth + 2 - (taps - 1) * dilation - 1) / stride + 1;
    const std::vector<float> x = normal(2 * kWidth * kChannels, random);
    const std::vector<float> bias = normal(kChannels, random);
    for (const KernelSet& set : supported_kernel_sets()) {
      std::vector<float> weights(matrix.values.size());
      set.decode_taps(matrix.panels, weights.data());
      const Windows::Line lines[] = {{x.data(), weights.data()},
                                     {&x[kWidth * kChannels], &weights[taps * kChannels]}};
      std::vector<float> y(outputs * kChannels);
      set.depthwise({lines, kWidth, kChannels, outputs, taps, stride, /*padding=*/1, dilation},
                    {{0, kChannels}, bias.data(), y.data(), kChannels});
      for (int64_t i = 0; i < std::ssize(y); ++i) {
        const int64_t channel = i % kChannels;
        double exact = bias[channel];
        double size = std::abs(exact);
        for (int64_t tap = 0; tap < layout.columns; ++tap) {
          const int64_t pixel = i / kChannels * stride - 1 + tap % taps * dilation;
          const double input =
              pixel < 0 || pixel >= kWidth ? 0 : lines[tap / taps].x[pixel * kChannels + channel];
          exact += input * matrix.values[channel * layout.columns + tap];
          size += std::abs(input) * matrix.sizes[channel * layout.columns + tap];
        }
        ASSERT_NEAR(y[i], exact, (2 * taps + 4) * 0x1p-24 * size) << set.name << ", output " << i;
      }
    }
  }
}

TEST_P(MatmulTest, DirectPatchesMatchDoublePrecision) {
  constexpr int64_t kColumns = 27;
  const std::vector<float> x = normal(300, random);
  std::vector<int64_t> starts(53);
  std::vector<int64_t> places(kColumns);
  for (std::vector<int64_t>* offsets : {&starts, &places})
    std::ranges::generate(*offsets, [&] { return random() % 100; });
  constexpr int64_t kGroupChannels = 3;
  for (const auto& [rows, group_rows] :
       {std::pair<int64_t, int64_t>(5, 0), {96, 0}, {150, 0}, {150, 5}, {96, 8}, {144, 24}}) {
    PanelLayout layout = shaped(rows, kColumns, 9);
    if (layout.is_by_row()) layout.order = Order::kDense;
    const Matrix matrix(layout, random);
    for (const KernelSet& set : supported_kernel_sets()) {
      std::vector<float> weights(matrix.values.size() + kPanelRows);
      set.decode_taps(matrix.panels, weights.data());
      std::vector<float> y(starts.size() * rows + 1, kPoison);
      set.matmul_direct({weights.data(), rows},
                        {x.data(), starts, places, group_rows, kGroupChannels},
                        {{0, rows}, nullptr, y.data(), rows});
      ASSERT_EQ(y.back(), kPoison);
      for (int64_t i = 0; i + 1 < std::ssize(y); ++i) {
        double exact = 0;
        double size = 0;
        const int64_t offset = group_rows == 0 ? 0 : i % rows / group_rows * kGroupChannels;
        for (int64_t c = 0; c < kColumns; ++c) {
          const double input = x[starts[i / rows] + offset + places[c]];
          exact += input * matrix.values[i % rows * kColumns + c];
          size += std::abs(input) * matrix.sizes[i % rows * kColumns + c];
        }
        ASSERT_NEAR(y[i], exact, (kColumns + 4) * 0x1p-24 * size) << set.name << ", output " << i;
      }
    }
  }
}

TEST_P(MatmulTest, ANanActivationReachesOnlyItsOwnOutputs) {
  const Matrix matrix(shaped(5, 70, 32), random);
  std::vector<float> x = normal(2 * 70, random);
  x[37] = std::numeric_limits<float>::quiet_NaN();
  for (const KernelSet& set : supported_kernel_sets()) {
    std::vector<float> y(2 * 5);
    multiply(set, supports_int8(matrix.panels.layout), matrix.panels, x,
             {{0, 5}, nullptr, y.data(), 5});
    for (int i = 0; i < 10; ++i) EXPECT_EQ(std::isnan(y[i]), i < 5) << set.name;
    if (GetParam().layout.order == Order::kTwoOfFour) continue;  // It never meets a pruned weight.
    y.assign(5, 0);
    multiply(set, supports_int8(matrix.panels.layout), matrix.panels, {x.begin(), x.begin() + 70},
             {{0, 5}, nullptr, y.data(), 5});
    for (const float value : y) EXPECT_TRUE(std::isnan(value)) << set.name;
  }
}

TEST_P(MatmulTest, DequantizedRowsAreTheValues) {
  for (const auto& [columns, group_size] : {std::pair<int64_t, int64_t>{45, 20}, {123, 60}}) {
    const Matrix matrix(shaped(37, columns, group_size), random);
    std::vector<int64_t> rows(60);
    std::vector<float> values(rows.size() * columns);
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i] = static_cast<int64_t>(random() % 37);
      dequantize_row(matrix.panels, rows[i], &values[i * columns]);
      for (int64_t c = 0; c < columns; ++c) {
        const int64_t at = rows[i] * columns + c;
        ASSERT_NEAR(values[i * columns + c], matrix.values[at], 0x1p-23 * matrix.sizes[at]);
      }
    }
    values.push_back(kPoison);
    for (const KernelSet& set : supported_kernel_sets()) {
      std::vector<float> decoded(values.size(), kPoison);
      set.decode_rows(matrix.panels, rows, decoded.data());
      EXPECT_EQ(decoded, values) << set.name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, MatmulTest, ::testing::ValuesIn(kFormats),
                         ::testing::PrintToStringParamName());

TEST(KernelSets, CoverTheInstructionSetsOfThisCpu) {
  const auto has = [](std::string_view name) {
    return std::ranges::count(supported_kernel_sets(), name, &KernelSet::name) == 1;
  };
  std::cout << "Kernel sets:";
  for (const KernelSet& set : supported_kernel_sets()) std::cout << ' ' << set.name;
  std::cout << '\n';
  EXPECT_FALSE(supported_kernel_sets().empty());
#if defined(__x86_64__) && !defined(__AVX2__)
  EXPECT_TRUE(has("portable"));
  EXPECT_EQ(has("avx2"), __builtin_cpu_supports("avx2") != 0);
  EXPECT_EQ(has("avx512"), __builtin_cpu_supports("avx512bw") != 0);
#elif defined(TORCHSMASH_EXPECTS_NEON_DOT)
  EXPECT_TRUE(has("neon-dot"));
#else
  EXPECT_TRUE(has(supported_kernel_sets().front().name));
#endif
}

}  // namespace
}  // namespace torchsmash::kernels
