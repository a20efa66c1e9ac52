// The codes that skip connections and concatenations carry between static layers.
#include "tests/graph/script.h"

namespace torchsmash::testing {
namespace {

using ::testing::Contains;
using ::testing::Pair;

class StaticLinks : public OptimizedExecutor {
 protected:
  static constexpr float kStep = 0.05F;
  static constexpr int kZeroPoint = 90;

  static CompressedWeight static_weight(int64_t outputs, int64_t inputs, bool serves_skips) {
    CompressedWeight weight =
        quantize_to_nearest(at::randn({outputs, inputs, 1, 1}) / std::sqrt(inputs),
                            matrix_axes(4, 0), {.bits = 7, .group_size = inputs});
    weight.input_range = {8, kStep, kZeroPoint, serves_skips};
    weight.input_scales = ((at::rand({inputs}) + 0.5) * at::randn({inputs}).sign()).to(at::kHalf);
    return weight;
  }

  /// Returns the values that the weight's codes for `x` stand for.
  static Tensor rounded(const Tensor& x, const CompressedWeight& weight) {
    const Tensor scales = weight.input_scales.to(at::kFloat).view({-1, 1, 1});
    return at::fake_quantize_per_tensor_affine(x * scales, kStep, kZeroPoint, 0, 255) / scales;
  }

  static Tensor convolved(const Tensor& x, const CompressedWeight& weight) {
    const Tensor scales = weight.input_scales.to(at::kFloat).view({-1, 1, 1});
    CompressedWeight plain = weight;
    plain.input_scales = Tensor();
    return at::conv2d(rounded(x, weight) * scales, plain.dequantize());
  }

  /// Float rounding moves a few codes to a neighbour, which changes all channels of those pixels.
  static bool agree_in_most_pixels(const Tensor& actual, const Tensor& expected) {
    return (actual - expected).abs().amax(1).median().item<double>() < 1e-4;
  }

  std::string layer(const std::string& x, const CompressedWeight& weight) {
    return script.let("torch.conv2d({}, {})", x, script.parameter(weight));
  }

  Script script;
};

TEST_F(StaticLinks, ASkipConnectionCarriesTheCodesOfARangeThatServesIt) {
  // Each sum is of the branch {0} and the skip {1}. An `alpha` leaves it to LibTorch.
  const std::array sums = {"{0} + {1}", "{0}.add_({1})", "{1} + {0}",
                           "torch.add({0}, {1}, alpha=2)"};
  for (int trial = 0; trial < 32; ++trial) {
    SCOPED_TRACE(trial);
    at::set_num_threads(one_of({1, 2, 3}));
    script = Script();
    const bool serves_skips = trial % 8 < 4;
    const int64_t channels = one_of({32, 43, 136});
    const std::array weights = {static_weight(channels, 32, false),
                                static_weight(channels, channels, serves_skips)};
    const std::string skip = layer("x", weights[0]);
    script.finish(script.let(
        "{}.relu()", script.let(fmt::runtime(sums.at(trial % 4)), layer(skip, weights[1]), skip)));
    const Tensor x = at::randn({2, 32, one_of({3, 30}), 7});
    const Tensor exact = convolved(x, weights[0]);
    const Tensor carried = serves_skips ? rounded(exact, weights[1]) : exact;
    const Tensor expected =
        convolved(exact, weights[1]).add(carried, trial % 4 == 3 ? 2 : 1).relu();
    EXPECT_TRUE(agree_in_most_pixels(script.run(x)[0].toTensor(), expected));
    x[1][5][2][2] = NAN;
    EXPECT_TRUE(
        script.run(x)[0].toTensor().isnan().equal(script.expected(x)[0].toTensor().isnan()));
  }
}

TEST_F(StaticLinks, ASkipConnectionPassesABlock) {
  for (const int64_t size : {7, 45}) {
    script = Script();
    const std::array weights = {static_weight(32, 32, false), static_weight(144, 32, true),
                                static_weight(32, 144, false)};
    const auto branch = [&](const std::string& x, const std::string& filter) {
      const std::string wide = script.let("torch.relu6({})", layer(x, weights[1]));
      return layer(script.let("torch.conv2d({}, {}, None, 1, 1, 1, 144)", wide, filter),
                   weights[2]);
    };
    const std::string filter = script.weight({144, 1, 3, 3});
    const std::string skip = layer("x", weights[0]);
    script.finish(fmt::format("{} + {}, {}", branch(skip, filter), skip,
                              branch(layer("x", weights[0]), filter)));
    EXPECT_THAT(script.fused(), Contains(Pair("convolution_block", 2)));
    const Tensor x = at::randn({2, 32, size, size});
    const c10::Stack results = script.run(x);
    EXPECT_TRUE(agree_in_most_pixels(results[0].toTensor() - results[1].toTensor(),
                                     rounded(convolved(x, weights[0]), weights[1])));
  }
}

TEST_F(StaticLinks, ASkipConnectionMayStartAtAPooling) {
  std::array weights = {static_weight(32, 32, false), static_weight(32, 32, true)};
  weights[1].input_scales.abs_();
  const std::string skip = script.let("torch.max_pool2d({}, 2)", layer("x", weights[0]));
  script.finish(script.let("{} + {}", layer(skip, weights[1]), skip));
  const Tensor x = at::randn({2, 32, 10, 10});
  const Tensor exact = at::max_pool2d(convolved(x, weights[0]), 2);
  EXPECT_TRUE(agree_in_most_pixels(script.run(x)[0].toTensor(),
                                   convolved(exact, weights[1]) + rounded(exact, weights[1])));
}

TEST_F(StaticLinks, AveragePoolingWritesCodes) {
  const std::array weights = {static_weight(43, 32, false), static_weight(32, 43, false)};
  script.finish(
      layer(script.let("torch.avg_pool2d({}, 3, 2, 1)", layer("x", weights[0])), weights[1]));
  EXPECT_THAT(script.fused(), Contains(Pair("static_link", 1)));
  const Tensor x = at::randn({2, 32, 21, 20});
  EXPECT_TRUE(agree_in_most_pixels(
      script.run(x)[0].toTensor(),
      convolved(at::avg_pool2d(convolved(x, weights[0]), 3, 2, 1), weights[1])));
}

TEST_F(StaticLinks, APoolingBesideALayerReadsTheCodesOfARangeThatServesIt) {
  using Pool = std::function<Tensor(const Tensor&)>;
  const std::vector<std::pair<std::string, Pool>> pools = {
      {"max_pool2d({}, 3, 2, 1)", [](const Tensor& x) { return at::max_pool2d(x, 3, 2, 1); }},
      {"avg_pool2d({}, 3, 1, 1)", [](const Tensor& x) { return at::avg_pool2d(x, 3, 1, 1); }},
      {"avg_pool2d({}, 3, 2, 1, True)",
       [](const Tensor& x) { return at::avg_pool2d(x, 3, 2, 1, true); }},
      {"avg_pool2d({}, 3, 2, 1, True, False)",
       [](const Tensor& x) { return at::avg_pool2d(x, 3, 2, 1, true, false); }},
      {"avg_pool2d({}, 9, divisor_override=5)",
       [](const Tensor& x) { return at::avg_pool2d(x, 9, {}, 0, false, true, 5); }}};
  for (int trial = 0; trial < 40; ++trial) {
    SCOPED_TRACE(trial);
    at::set_num_threads(one_of({1, 2, 3}));
    script = Script();
    const auto& [call, pool] = pools[trial % 5];
    const bool serves_skips = trial / 5 % 2 == 0;
    const int64_t channels = one_of({32, 43, 136});
    std::array weights = {static_weight(channels, 32, false),
                          static_weight(32, channels, serves_skips),
                          static_weight(32, channels, false)};
    if (trial / 10 % 2 == 0) weights[1].input_scales.abs_();
    const std::string image = layer("x", weights[0]);
    const std::string beside = layer(image, weights[1]);
    const std::string pooled = script.let("torch.{}", fmt::format(fmt::runtime(call), image));
    const bool writes_codes = trial >= 20;
    script.finish((writes_codes ? layer(pooled, weights[2]) : pooled) + ", " + beside);
    const Tensor x = at::randn({4, 32, 21, 20});
    const Tensor exact = convolved(x, weights[0]);
    const Tensor expected = pool(serves_skips ? rounded(exact, weights[1]) : exact);
    EXPECT_TRUE(agree_in_most_pixels(script.run(x)[0].toTensor(),
                                     writes_codes ? convolved(expected, weights[2]) : expected));
    x[1][5][2][2] = NAN;
    EXPECT_TRUE(
        script.run(x)[0].toTensor().isnan().equal(script.expected(x)[0].toTensor().isnan()));
  }
}

TEST_F(StaticLinks, AMaxPoolingWritesItsPartOfAConcatenation) {
  const std::string image = layer("x", static_weight(40, 32, false));
  const std::string strided = script.let("torch.conv2d({}, {}, None, 2)", image,
                                         script.parameter(static_weight(24, 40, false)));
  const std::string pooled = script.let("torch.max_pool2d({}, 2)", image);
  script.finish(
      layer(script.let("torch.cat([{}, {}], 1)", strided, pooled), static_weight(32, 64, false)));
  EXPECT_THAT(script.fused(), Contains(Pair("static_link", 4)));
  const Tensor x = at::randn({2, 32, 8, 10});
  EXPECT_TRUE(agree_in_most_pixels(script.run(x)[0].toTensor(), script.expected(x)[0].toTensor()));
}

TEST_F(StaticLinks, ASkipConnectionWithAnotherReaderStaysInFloat) {
  const std::string skip = layer("x", static_weight(32, 32, false));
  script.finish(
      fmt::format("{1} + {0}, {0}.tanh()", skip, layer(skip, static_weight(32, 32, true))));
  const Tensor x = at::randn({2, 32, 9, 9});
  EXPECT_TRUE(agree_in_most_pixels(script.run(x)[0].toTensor(), script.expected(x)[0].toTensor()));
}

TEST_F(StaticLinks, ThePartsOfAConcatenationAreWrittenAsCodes) {
  for (int trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    at::set_num_threads(one_of({1, 2, 3}));
    script = Script();
    std::vector<std::string> parts;
    int64_t channels = 0;
    for (const int64_t own : {one_of({5, 32}), one_of({17, 64}), 40}) {
      parts.push_back(script.let("{}.relu()", layer("x", static_weight(own, 32, false))));
      channels += own;
    }
    const bool is_in_order = trial % 3 != 0;
    if (!is_in_order) std::swap(parts[0], parts[1]);
    std::string joined = script.let("torch.cat([{}, {}, {}], 1)", parts[0], parts[1], parts[2]);
    CompressedWeight reader = static_weight(24, channels, false);
    const bool pools = trial % 2 == 0;
    if (pools) {
      joined = script.let("torch.max_pool2d({}, 2)", joined);
      reader.input_scales.abs_();
    }
    script.finish(layer(joined, reader));
    EXPECT_THAT(script.fused(),
                Contains(Pair("static_link", (is_in_order ? 4 : 1) + (pools ? 1 : 0))));
    const Tensor x = at::randn({2, 32, 8, 10});
    EXPECT_TRUE(
        agree_in_most_pixels(script.run(x)[0].toTensor(), script.expected(x)[0].toTensor()));
    x[1][5][2][2] = NAN;
    EXPECT_TRUE(
        script.run(x)[0].toTensor().isnan().equal(script.expected(x)[0].toTensor().isnan()));
  }
}

TEST_F(StaticLinks, NarrowGroupsRunOnTheStaticKernel) {
  for (const auto& [groups, inputs, outputs] :
       {std::tuple(32, 4, 4), {6, 8, 8}, {9, 3, 5}, {16, 2, 1}, {19, 8, 8}, {4, 16, 16}}) {
    SCOPED_TRACE(groups);
    script = Script();
    CompressedWeight weight = quantize_to_nearest(
        at::randn({int64_t{groups} * outputs, inputs, 3, 3}) / 6, matrix_axes(4, 0),
        {.bits = one_of({6, 7, 8}), .group_size = int64_t{9} * inputs});
    weight.input_range = {8, kStep, kZeroPoint};
    weight.input_scales = (at::rand({inputs}) + 0.5).to(at::kHalf);
    weight.output_bias = at::randn({weight.rows()});
    const std::string name = script.parameter(weight);
    script.finish(script.let("torch.conv2d({}, {}, None, {}, 1, 1, {}).relu()",
                             layer("x", static_weight(int64_t{groups} * inputs, 32, false)), name,
                             one_of({1, 2}), groups));
    const Tensor x = at::randn({2, 32, 9, 9});
    const Tensor actual = script.run(x)[0].toTensor();
    EXPECT_EQ(source_of(script.module().attr("p0").toTensor())->packed->calls().dense, 0);
    EXPECT_TRUE(agree_in_most_pixels(actual, script.expected(x)[0].toTensor()));
    x[1][5][2][2] = NAN;
    EXPECT_TRUE(
        script.run(x)[0].toTensor().isnan().equal(script.expected(x)[0].toTensor().isnan()));
  }
}

TEST_F(StaticLinks, APartThatTheKernelsDoNotWriteJoinsTheOthers) {
  const std::string first = layer("x", static_weight(32, 32, false));
  const std::string narrow_groups =
      script.let("torch.conv2d(x, {}, None, 1, 1, 1, 8)", script.weight({16, 4, 3, 3}));
  const std::string last = layer("x", static_weight(24, 32, false));
  script.finish(layer(script.let("torch.cat([{}, {}, {}], 1)", first, narrow_groups, last),
                      static_weight(24, 72, false)));
  EXPECT_THAT(script.fused(), Contains(Pair("static_link", 4)));
  const Tensor x = at::randn({2, 32, 8, 10});
  EXPECT_TRUE(agree_in_most_pixels(script.run(x)[0].toTensor(), script.expected(x)[0].toTensor()));
}

}  // namespace
}  // namespace torchsmash::testing
