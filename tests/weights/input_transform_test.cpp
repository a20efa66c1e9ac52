#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

using InputTransformTest = Seeded;

/// What scales and a rotation multiply an input by, from Sylvester's construction.
Tensor mixer_of(const CompressedWeight& weight) {
  Tensor block = at::ones({1, 1}, at::kDouble);
  while (block.size(0) < weight.rotation)
    block = at::kron(at::tensor({1.0, 1.0, 1.0, -1.0}).view({2, 2}), block) / std::sqrt(2.0);
  const Tensor scales = weight.input_scales.to(at::kDouble);
  return scales.diag().mm(at::kron(at::eye(scales.size(0) / block.size(0), at::kDouble), block));
}

CompressedWeight mixed(CompressedWeight weight, int64_t rotation) {
  const int64_t channels = weight.shape[weight.axes.back()];
  weight.input_scales = ((at::rand({channels}) + 0.5) * at::randn({channels}).sign()).to(at::kHalf);
  weight.rotation = rotation;
  return weight;
}

TEST_F(InputTransformTest, ThresholdsScalesAndRotationComeInThatOrder) {
  CompressedWeight plain = quantize_to_nearest(at::randn({37, 96}), {0, 1}, {});
  plain.activations = Activations::kFloat;
  const Tensor x = at::randn({3, 5, 96});
  for (const int64_t rotation : {0, 2, 4, 32}) {
    CompressedWeight weight = mixed(plain, rotation);
    const Tensor folded =
        plain.dequantize().to(at::kDouble).mm(mixer_of(weight).t()).to(at::kFloat);
    weight.input_thresholds = at::rand({96});
    weight.output_bias = at::randn({37});
    const Tensor packed = at::zeros({37, 96});
    pack(packed, weight);
    const Tensor expected =
        at::linear(x * x.abs().ge(weight.input_thresholds), folded, weight.output_bias);
    EXPECT_TRUE(close(at::linear(x, packed), expected));
    EXPECT_TRUE(close(at::linear(x, packed.slice(0, 5, 20)), expected.slice(2, 5, 20)));
    const Tensor part = at::_ops::split_sizes::call(packed, {7, 30}, 0)[1];
    EXPECT_TRUE(close(at::linear(x, part), expected.slice(2, 7)));
    EXPECT_TRUE(close(at::embedding(packed, at::arange(3, 9)), folded.slice(0, 3, 9)));
    EXPECT_TRUE(close(weight.dequantize(), folded));
    EXPECT_TRUE(close(dense(packed), folded));
  }
}

TEST_F(InputTransformTest, TheIntegerKernelsReadAFixedRangeExactly) {
  for (const QuantScheme& format :
       {QuantScheme{.bits = 8}, QuantScheme{.bits = 4, .group_size = 20},
        QuantScheme{.grid = Grid::kZeroPoint, .bits = 5}, QuantScheme{.grid = Grid::kIq4Nl}}) {
    for (const InputRange& range : {InputRange{8, 0.1F, 0}, InputRange{8, 0.02F, 255},
                                    InputRange{8, 3, 128}, InputRange{3, 0.5F, 2}}) {
      CompressedWeight weight = quantize_to_nearest(at::randn({37, 75}), {0, 1}, format);
      weight.input_range = range;
      const Tensor packed = at::zeros({37, 75});
      pack(packed, weight);
      for (const int64_t count : {1, 300}) {
        const int highest = (1 << range.bits) - 1;
        const Tensor codes = at::randint(-20, highest + 20, {count, 75}, at::kFloat);
        const Tensor x = (codes - range.zero_point + 0.8 * at::rand_like(codes) - 0.4) * range.step;
        const Tensor levels = (codes.clamp(0, highest) - range.zero_point) * range.step;
        EXPECT_TRUE(close(at::linear(x, packed), at::linear(levels, weight.dequantize())));
      }
    }
  }
}

TEST_F(InputTransformTest, ConvolutionsWithNoKernelApplyItToo) {
  for (const auto& [groups, transposed] : {std::pair(1, false), {2, false}, {1, true}}) {
    const Tensor packed = at::randn({8, 8, 3, 3});
    CompressedWeight weight =
        mixed(quantize_to_nearest(packed, matrix_axes(4, transposed ? 1 : 0), {.bits = 8}), 4);
    weight.activations = Activations::kFloat;
    weight.input_thresholds = at::tensor({0.7F});
    weight.output_bias = at::randn({8});
    pack(packed, weight);
    const Tensor x = at::randn({2, int64_t{8} * groups, 6, 5});
    const auto convolve = [&](const Tensor& input, const Tensor& w, const Tensor& bias) {
      return at::convolution(input, w, bias, {2, 1}, {1, 1}, {1, 1}, transposed, {0, 0}, groups);
    };
    EXPECT_TRUE(close(convolve(x, packed, {}),
                      convolve(x * x.abs().ge(0.7), weight.dequantize(), weight.output_bias)));
  }
}

TEST_F(InputTransformTest, PartsThatDoNotFitAreRefused) {
  const auto with = [](const std::function<void(CompressedWeight&)>& change) {
    CompressedWeight weight = quantize_to_nearest(at::ones({4, 48}), {0, 1}, {});
    change(weight);
    return error_of([&] { weight.validate(); });
  };
  EXPECT_THAT(with([](auto& w) { w.rotation = 32; }), HasSubstr("divides 48"));
  EXPECT_THAT(with([](auto& w) { w.input_scales = at::zeros({48}, at::kHalf); }),
              HasSubstr("zero"));
  EXPECT_THAT(with([](auto& w) { w.input_thresholds = at::ones({5}); }), HasSubstr("thresholds"));
  EXPECT_THAT(with([](auto& w) { w.input_range = {4, 1, 16}; }), HasSubstr("no input range"));
  EXPECT_THAT(with([](auto& w) { w.output_bias = at::ones({5}); }), HasSubstr("biases"));
}

TEST_F(InputTransformTest, AllOfItSurvivesSavingAndLoading) {
  const TemporaryFolder folder;
  Net net;
  const Tensor x = correlated(256, 40);
  const SmashedModel smashed = smash(
      net, config_of({"activation_sparsity", "awq", "hadamard", "gptq", "static_activations"}, x));
  smashed.save(folder / "file");
  Net fresh;
  load(fresh, folder / "file");
  EXPECT_TRUE(fresh.forward(x).equal(net.forward(x)));
  EXPECT_EQ(inspect(folder / "file")["first.weight"].format, "q4_0+threshold+h8+a8");
  EXPECT_EQ(inspect(folder / "file").bytes(), smashed.report().bytes());
}

}  // namespace
}  // namespace torchsmash::testing
