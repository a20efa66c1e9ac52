// The optimized executor's blocks of convolutions, and the codes between its static layers.
#include "tests/graph/script.h"

namespace torchsmash::testing {
namespace {

using ::testing::Contains;
using ::testing::Pair;

TEST_F(OptimizedExecutor, RandomBlocksRunInBands) {
  for (int trial = 0; trial < 90; ++trial) {
    at::set_num_threads(one_of({1, 2, 3}));
    Script script(/*is_static=*/trial >= 50);
    const bool expands = trial % 3 != 0;
    const Image input = {"x", expands ? one_of({3, 32}) : 136, one_of({47, 60, 85})};
    Image x = input;
    const auto add_layer = [&](int64_t outputs, int64_t kernel, int64_t groups) {
      x = convolution(script, x, outputs, kernel, groups);
      x.name = script.let("torch.silu({})", batch_norm(script, x));
    };
    if (expands) add_layer(136, one_of({1, 1, 3}), 1);
    add_layer(136, one_of({2, 3, 3, 5}), 136);
    if (trial % 3 != 1) add_layer(input.channels, 1, 1);
    if (x.size == input.size && x.channels == input.channels) x.name = script.let("{} + x", x.name);
    script.finish(x.name);
    EXPECT_THAT(script.fused(), Contains(Pair("convolution_block", 1)));
    ASSERT_TRUE(
        script.matches(at::randn({one_of({1, 2}), input.channels, input.size, input.size})));
  }
}

TEST_F(OptimizedExecutor, AGateRunsWithinTheConvolutionAfterIt) {
  for (int trial = 0; trial < 60; ++trial) {
    at::set_num_threads(one_of({1, 2, 3}));
    Script script(/*is_static=*/trial >= 30);
    const Image input = {"x", one_of({20, 96, 200}), one_of({1, 7, 30})};
    Image x = convolution(script, input, input.channels, 1, 1);
    const std::string image = x.name;
    x.name = script.let("{0}.mean([2, 3], True).sigmoid() * {0}", image);
    const bool changes_image = trial % 5 == 0;
    if (changes_image) script.let("{}.mul_(2)", image);
    x = convolution(script, x, input.channels, one_of({1, 1, 3}), 1);
    x.name = batch_norm(script, x);
    if (x.size == input.size) x.name = script.let("{}.add_({})", image, x.name);
    script.finish(convolution(script, x, 32, 1, 1).name);
    EXPECT_EQ(script.fused().contains("gated_convolution"), !changes_image);
    ASSERT_TRUE(
        script.matches(at::randn({one_of({1, 3}), input.channels, input.size, input.size})));
  }
}

TEST_F(OptimizedExecutor, StaticLayersPassCodesButKeepNan) {
  Script script(/*is_static=*/true);
  const auto layer = [&](const std::string& x) {
    return script.let("torch.conv2d({}, {}, None, 1, 1).relu()", x, script.weight({32, 32, 3, 3}));
  };
  script.finish(layer(script.let("torch.max_pool2d({}, 2)", layer("x"))));
  EXPECT_THAT(script.fused(), Contains(Pair("static_link", 2)));
  const Tensor x = at::randn({2, 32, 12, 12});
  ASSERT_TRUE(script.matches(x));
  const Tensor before = script.run(x)[0].toTensor();
  x[1][3][0][0] = NAN;
  const Tensor after = script.run(x)[0].toTensor();
  EXPECT_TRUE(close(after[0], before[0], 1e-2));
  EXPECT_TRUE(after[1][0][0][0].isnan().item<bool>());
}

TEST_F(OptimizedExecutor, PoolingTakesThePartialWindowsOfCeilMode) {
  for (int trial = 0; trial < 60; ++trial) {
    Script script(/*is_static=*/trial % 2 == 0);
    const auto layer = [&](const std::string& x) {
      return script.let("torch.conv2d({}, {})", x, script.weight({24, 24, 1, 1}));
    };
    script.finish(layer(script.let("torch.max_pool2d({}, {}, {}, {}, 1, True)", layer("x"),
                                   one_of({2, 3}), one_of({2, 3}), one_of({0, 1}))));
    ASSERT_TRUE(script.matches(at::randn({2, 24, one_of({6, 7, 8}), one_of({6, 7, 8})})));
  }
}

TEST_F(OptimizedExecutor, ConvolutionsThatShareTheirInputGiveWhatEachDoesAlone) {
  for (int trial = 0; trial < 60; ++trial) {
    at::set_num_threads(one_of({1, 2, 3}));
    Script script;
    const int64_t channels = one_of({24, 40, 64});
    std::string results;
    for (int i = 0; i < 4; ++i) {
      const int64_t kernel = one_of({1, 1, 1, 3});
      const bool is_static = trial % 3 == 0 && random() % 4 > 0;
      CompressedWeight weight = quantize_to_nearest(
          at::randn({20, channels, kernel, kernel}), matrix_axes(4, 0),
          {.bits = one_of({8, 8, 5}), .group_size = is_static ? channels * kernel * kernel : 32});
      if (is_static) weight.input_range = {8, one_of({0.03F, 0.03F, 0.05F}), 128};
      if (random() % 5 == 0) weight.input_scales = (at::rand({channels}) + 0.5).to(at::kHalf);
      results += script.let("torch.conv2d(x, {}, None, {}, {})", script.parameter(weight),
                            one_of({1, 1, 2}), one_of({0, 0, 0, 1})) +
                 ", ";
    }
    script.finish(results + "x");
    EXPECT_THAT(script.fused(), Contains(Pair("shared_input", 1)));
    const Tensor x = at::randn({2, channels, 9, 8});
    ASSERT_TRUE(script.matches(x));
    x[1][5][2][2] = NAN;
    EXPECT_TRUE(
        script.run(x)[3].toTensor().isnan().equal(script.expected(x)[3].toTensor().isnan()));
  }
}

TEST_F(OptimizedExecutor, AConcatenationWritesCodesForTheLayerAfterIt) {
  Script script(/*is_static=*/true);
  const std::string grown =
      script.let("torch.conv2d(x, {}, None, 1, 1)", script.weight({12, 32, 3, 3}));
  const std::string joined = script.let("torch.cat([x, {}], 1)", grown);
  const std::string normal = script.let("{}.relu_()", batch_norm(script, {joined, 44}));
  script.finish(script.let("torch.conv2d({}, {})", normal, script.weight({32, 44, 1, 1})));
  EXPECT_THAT(script.fused(),
              AllOf(Contains(Pair("cat+batch_norm+relu", 1)), Contains(Pair("static_link", 1))));
  const Tensor x = at::randn({2, 32, 9, 9});
  EXPECT_TRUE(script.matches(x));
  EXPECT_TRUE(script.matches(x.contiguous(at::MemoryFormat::ChannelsLast)));
}

/// An inverted residual with ReLU6, whose projection has a static range of 0 to `peak`.
class BoundedBlock : public OptimizedExecutor {
 protected:
  std::string static_layer(const std::string& x, int64_t inputs, int64_t outputs,
                           InputRange range) {
    CompressedWeight weight =
        quantize_to_nearest(at::randn({outputs, inputs, 1, 1}) / std::sqrt(inputs),
                            matrix_axes(4, 0), {.bits = 7, .group_size = inputs});
    weight.input_range = range;
    return script.let("torch.conv2d({}, {})", x, script.parameter(weight));
  }

  void build(int64_t size, float peak, bool has_float_stem) {
    script = Script();
    Image x = {"x", one_of({32, 70, 144}), size};
    x.name = has_float_stem ? script.let("torch.conv2d(x, {}, None, 1, 1)",
                                         script.weight({x.channels, 24, 3, 3}))
                            : static_layer("x", 24, x.channels, {8, peak / 200, 128});
    x.name = script.let("torch.relu6({})", x.name);
    x.name =
        script.let("torch.conv2d({0}, {1}, None, {2}, 1, 1, {3}).relu()", x.name,
                   script.weight({x.channels, 1, 3, one_of({3, 5})}), one_of({1, 2}), x.channels);
    script.finish(static_layer(x.name, x.channels, 24, {8, peak / 255, 0}));
  }

  /// Returns the share of pixels that differ by more than float rounding from the op-by-op result.
  double share_of_changed_pixels(const Tensor& x) {
    const Tensor expected = script.expected(x)[0].toTensor();
    const Tensor errors = script.run(x)[0].toTensor() - expected;
    EXPECT_LT((errors.norm() / expected.norm()).item<double>(), 1e-2);
    return errors.abs().amax(1).gt(1e-4 * expected.std()).to(at::kDouble).mean().item<double>();
  }

  Script script;
};

TEST_F(BoundedBlock, RunsInIntegersAndKeepsNan) {
  for (int trial = 0; trial < 30; ++trial) {
    at::set_num_threads(one_of({1, 2, 3}));
    const int64_t size = one_of({7, 14, 45});
    build(size, 6, /*has_float_stem=*/trial % 3 == 0);
    const Tensor x = at::randn({2, 24, size, size});
    EXPECT_GT(share_of_changed_pixels(x), 0.03) << trial;
    x[1][5][3][3] = NAN;
    const Tensor is_nan = script.run(x)[0].toTensor().isnan();
    EXPECT_TRUE(is_nan.any().item<bool>());
    EXPECT_TRUE(is_nan.equal(script.expected(x)[0].toTensor().isnan()));
  }
}

TEST_F(BoundedBlock, StaysInFloatIfItsValuesAreFarBelowTheBound) {
  for (const float peak : {0.05F, 1e-6F}) {
    build(45, peak, /*has_float_stem=*/false);
    EXPECT_LT(share_of_changed_pixels(at::randn({1, 24, 45, 45}) * (peak / 6)), 0.01);
  }
}

}  // namespace
}  // namespace torchsmash::testing
