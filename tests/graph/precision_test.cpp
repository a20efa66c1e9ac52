// Where the optimized executor rounds linear layers and attention more coarsely.
#include "tests/graph/script.h"

namespace torchsmash::testing {
namespace {

using ::testing::Contains;
using ::testing::Pair;

/// A matrix with one scale a row, whose inputs are rotated in blocks of 64.
struct RotatedLayer {
  RotatedLayer(int bits, const Tensor& input_scales)
      : weight(quantize_to_nearest(at::randn({80, 192}), matrix_axes(2, 0),
                                   {.bits = bits, .group_size = 192})),
        values(weight.dequantize().to(at::kDouble)) {
    weight.rotation = 64;
    weight.input_scales = input_scales.to(at::kHalf);
  }

  /// Computes the layer in double precision, with per-token rounding.
  Tensor per_token(const Tensor& x) const {
    Tensor rotation = at::eye(1, at::kDouble);
    while (rotation.size(0) < 64)
      rotation = at::kron(at::tensor({1., 1., 1., -1.}).view({2, 2}), rotation);
    const Tensor rotated =
        (x.to(at::kDouble) * weight.input_scales).matmul(at::kron(at::eye(3), rotation / 8));
    const Tensor step = rotated.abs().amax(-1, /*keepdim=*/true) / 127;
    return ((rotated / step).round() * step).matmul(values.t());
  }

  CompressedWeight weight;
  Tensor values;
};

TEST_F(OptimizedExecutor, ManyRotatedInputsOfACoarseWeightAreRoundedPerToken) {
  const Tensor signs = at::randn({192}).sign();
  const std::array<RotatedLayer, 4> layers = {
      {{5, signs}, {4, signs}, {6, -signs.flip(0)}, {8, signs}}};
  const Tensor bias = at::randn({80});
  Script script;
  std::string results;
  for (const RotatedLayer& layer : layers) {
    results += (results.empty() ? "" : ", ") + script.let("torch.linear(x, {}, {}).relu()",
                                                          script.parameter(layer.weight),
                                                          script.parameter(bias));
  }
  script.finish(results);
  EXPECT_THAT(script.fused(), Contains(Pair("shared_input", 1)));
  for (const int64_t tokens : {20, 32, 700}) {
    at::set_num_threads(tokens == 32 ? 1 : 3);
    const Tensor x = at::randn({2, tokens, 192}) * at::randn({2, tokens, 1}).exp();
    const c10::Stack outputs = script.run(x);
    for (size_t i = 0; i < layers.size(); ++i) {
      const Tensor expected = (layers[i].per_token(x) + bias).relu();
      // Rounding in blocks differs by nearly 1e-2, and float32 moves a few codes to a neighbour.
      const auto error =
          ((outputs[i].toTensor() - expected).norm() / expected.norm()).item<double>();
      EXPECT_LT(error, 2e-2);
      EXPECT_EQ(error < 1e-3, tokens >= 32 && layers[i].weight.bits <= 6) << error << " in " << i;
    }
    x[1][3][100] = NAN;
    const Tensor is_nan = script.run(x)[0].toTensor().isnan();
    EXPECT_TRUE(is_nan[1][3].all().item<bool>());
    EXPECT_EQ(is_nan.sum().item<int64_t>(), 80);
  }
}

TEST_F(OptimizedExecutor, AttentionRoundsOnlyAfterLayersThatDo) {
  for (const bool rounds : {false, true}) {
    Script script(/*is_static=*/rounds);
    const std::string heads = script.let("torch.linear(x, {})", script.weight({32, 32}));
    script.finish(fmt::format("torch.scaled_dot_product_attention({0}, {0}, {0}), {0}", heads));
    const c10::Stack results = script.run(at::randn({1, 2, 300, 32}));
    const Tensor operand = results[1].toTensor().to(at::kDouble);
    const Tensor exact = at::scaled_dot_product_attention(operand, operand, operand);
    EXPECT_LT(((results[0].toTensor() - exact).norm() / exact.norm()).item<double>(),
              rounds ? 2e-3 : 2e-6);
  }
}

TEST_F(OptimizedExecutor, MaskedValuesDoNotCoarsenTheOthers) {
  Script script(/*is_static=*/true);
  const std::string y = script.let("torch.linear(x, {})", script.weight({32, 32}));
  script.finish(fmt::format(
      "torch.scaled_dot_product_attention({0}, {0}[:, :2], x[:, :2], x[:, :1, None, :, 0] < 99, "
      "enable_gqa=True)",
      y));
  const Tensor x = at::randn({2, 4, 200, 32});
  x[1][0].slice(0, 150).fill_(9999);
  EXPECT_TRUE(script.matches(x));
}

}  // namespace
}  // namespace torchsmash::testing
