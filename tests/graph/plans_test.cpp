// A fused convolution keeps its plan from call to call, and must notice whatever outdates it.
#include "tests/graph/script.h"

namespace torchsmash::testing {
namespace {

using Plans = OptimizedExecutor;

TEST_F(Plans, FollowEachParameterThatIsWrittenThroughAPointer) {
  for (const bool is_static : {false, true}) {
    Script script(is_static);
    std::vector<Tensor> held;
    const auto parameter = [&](at::IntArrayRef shape) {
      return script.shared_parameter(held.emplace_back(at::rand(shape) / 4 + 0.1));
    };
    const auto layer = [&](const std::string& x, const std::string& weight, int padding,
                           int groups) {
      const std::string y = script.let("torch.conv2d({}, {}, {}, 1, {}, 1, {})", x, weight,
                                       parameter({32}), padding, groups);
      return script.let(
          "torch.batch_norm({}, {}, {}, {}, {}, False, 0.1, 1e-3, False).mul({}).relu()", y,
          parameter({32}), parameter({32}), parameter({32}), parameter({32}),
          parameter({32, 1, 1}));
    };
    std::string x = layer("x", script.weight({32, 32, 1, 1}), 0, 1);
    x = layer(layer(x, parameter({32, 1, 3, 3}), 1, 32), script.weight({32, 32, 1, 1}), 0, 1);
    script.finish(layer(script.let("{} + x", x), parameter({32, 32, 1, 1}), 0, 1));
    EXPECT_TRUE(script.fused().contains("convolution_block"));
    const Tensor image = at::randn({1, 32, 9, 9}) * 3;
    Tensor before = script.run(image)[0].toTensor();
    for (const Tensor& tensor : held) {
      for (float& value : std::span(tensor.data_ptr<float>(), tensor.numel())) value *= 1.2F;
      EXPECT_TRUE(script.matches(image));
      const Tensor after = script.run(image)[0].toTensor();
      EXPECT_FALSE(std::exchange(before, after).equal(after));
    }
  }
}

TEST_F(Plans, FollowTheSizesTheThreadsAndTheResidual) {
  for (const bool is_static : {false, true}) {
    Script script(is_static);
    std::string x = script.let("torch.relu6(torch.conv2d(x, {}))", script.weight({144, 32, 1, 1}));
    x = script.let("torch.conv2d({}, {}, None, 1, 1, 1, 144).relu()", x,
                   script.weight({144, 1, 3, 3}));
    x = script.let("torch.conv2d({}, {}) + x", x, script.weight({32, 144, 1, 1}));
    // For one pixel, this residual is a term for each channel.
    script.finish(script.let("torch.conv2d({0}, {1}) + {0}", x, script.weight({32, 32, 1, 1})));
    for (const int64_t size : {1, 1, 1, 18, 18, 18, 18, 5, 40, 40}) {
      at::set_num_threads(at::get_num_threads() == 1 ? 3 : 1);
      const Tensor image = at::randn({1, 32, size, size});
      EXPECT_TRUE(script.matches(image)) << size;
      const Tensor first = script.run(image)[0].toTensor();
      EXPECT_TRUE(script.run(at::full_like(image, NAN))[0].toTensor().isnan().all().item<bool>());
      EXPECT_TRUE(script.run(image)[0].toTensor().equal(first)) << size;
    }
  }
}

TEST_F(Plans, KeepNoWeightAlive) {
  Script script;
  script.finish(script.let("torch.conv2d(x, {})", script.weight({32, 32, 1, 1})));
  const Tensor x = at::randn({1, 32, 5, 5});
  script.run(x);
  const Tensor weight = script.module().attr("p0").toTensor();
  const std::weak_ptr<const PackedWeight> replaced = source_of(weight)->packed;
  const CompressedWeight other =
      quantize_to_nearest(at::randn(weight.sizes()), matrix_axes(4, 0), {.bits = 8});
  set_source(weight, {.packed = std::make_shared<PackedWeight>(other)});
  EXPECT_TRUE(replaced.expired());
  EXPECT_TRUE(close(script.run(x)[0].toTensor(), at::conv2d(x, other.dequantize()), 2e-2));
}

}  // namespace
}  // namespace torchsmash::testing
