#include "tests/support/calibrated.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/passes/self_check/output_check.h"

namespace torchsmash::testing {
namespace {

using ::testing::Contains;
using SelfCheck = Seeded;

double sqnr(const Tensor& changed, const Tensor& original) {
  return -20 * std::log10(relative_error(changed, original));
}

SmashConfig with_data(const Tensor& inputs, const Tensor& labels = {}) {
  return SmashConfig().add_data(DataModule::from_tensors(inputs, labels));
}

nn::Sequential two_layers() {
  return nn::Sequential(nn::Linear(64, 128), nn::ReLU(), nn::Linear(128, 16));
}

/// Its second output is a small difference of two large ones, which only `touchy` decides.
struct Fragile : nn::Module {
  explicit Fragile(double gap) {
    const at::NoGradGuard no_grad;
    touchy->weight.slice(0, 32).copy_(touchy->weight.slice(0, 0, 32) +
                                      gap * at::randn({32, 64}) / 8);
  }
  std::tuple<Tensor, Tensor> forward(const Tensor& x) {
    const Tensor halves = touchy(x);
    return {sturdy(x), halves.slice(1, 32) - halves.slice(1, 0, 32)};
  }
  nn::Linear sturdy = register_module("sturdy", nn::Linear(64, 64));
  nn::Linear touchy = register_module("touchy", linear_of(at::randn({64, 64}) / 8));
};

Model model_of(const std::shared_ptr<Fragile>& net) {
  return {net, [net](const std::vector<Tensor>& x) { return net->forward(x[0]); }};
}

TEST_F(SelfCheck, ReportsTheLossOfNamedAlgorithmsAndWarns) {
  const at::NoGradGuard no_grad;
  auto net = two_layers();
  const Tensor x = at::randn({32, 64});
  const Tensor before = net->forward(x);
  const SmashReport report = smash(net, with_data(x).add("rtn:bits=2")).report();
  const QualityCheck quality = report.quality.value_or(QualityCheck());
  EXPECT_NEAR(quality.outputs.at(0).sqnr, sqnr(net->forward(x), before), 0.01);
  EXPECT_FALSE(quality.outputs.at(0).kl_divergence.has_value());
  EXPECT_EQ(report["0.weight"].fused_calls, 0);
  EXPECT_THAT(report.warnings, Contains(HasSubstr("beyond the bound")));
  EXPECT_THAT(summary_of(report), HasSubstr("32 held-out samples"));
}

TEST_F(SelfCheck, DistillDoesNotTrainOnTheWindowsThatAreChecked) {
  const DataModule text = DataModule::from_tensors(at::arange(128, at::kLong).view({32, 4}), {}, 1);
  SmashConfig config = SmashConfig().add("rtn").add("distill");
  config.add_data(DataModule::from_splits(text, text.spread(8), text));
  Recipe recipe(config);
  const CheckData check = take_check_data(nn::Embedding(128, 8), recipe);
  ASSERT_EQ(check.batches.size(), 1);
  const DataModule train = recipe.config.data().train();
  EXPECT_EQ(train.size(), 31);
  for (int64_t i = 0; i < train.size(); ++i)
    EXPECT_FALSE(train.batch(i).inputs[0].equal(check.batches.batch(0).inputs[0]));
}

TEST_F(SelfCheck, LabelsShowThatAnOutputIsLogits) {
  const at::NoGradGuard no_grad;
  auto net = two_layers();
  const Tensor x = 8 * at::randn({32, 64});
  const Tensor before = net->forward(x).log_softmax(1);
  const SmashReport report = smash(net, with_data(x, before.argmax(1)).add("rtn")).report();
  const auto expected =
      (before.exp() * (before - net->forward(x).log_softmax(1))).sum(1).mean().item<double>();
  EXPECT_NEAR(report.quality.value_or(QualityCheck()).outputs.at(0).kl_divergence.value_or(0),
              expected, 1e-3 * expected);
}

TEST_F(SelfCheck, EachBatchIsEitherHeldOutOrCalibratedOn) {
  for (const int64_t size : {2, 9, 16, 34}) {
    const DataModule all = DataModule::from_tensors(at::arange(size), {}, 1);
    const auto [held_out, rest] = hold_out_few(all, (size + 7) / 8);
    std::vector<Tensor> seen;
    for (const DataModule& part : {held_out, rest}) {
      for (int64_t i = 0; i < part.size(); ++i) seen.push_back(part.batch(i).inputs[0]);
    }
    EXPECT_TRUE(at::cat(seen).msort().equal(at::arange(size)));
  }
}

TEST_F(SelfCheck, TheDefaultSpendsBitsOnTheLayerAtFaultAlone) {
  const at::NoGradGuard no_grad;
  const Tensor fresh = at::randn({256, 64});
  for (const auto& [gap, remedy] : {std::pair(0.3, "8 bits"), std::pair(0.001, "not compressed")}) {
    const auto net = std::make_shared<Fragile>(gap);
    const auto [first, second] = net->forward(fresh);
    const SmashReport report = smash(model_of(net), with_data(at::randn({1024, 64}))).report();
    EXPECT_THAT(report["touchy.weight"].safeguard, HasSubstr(remedy));
    EXPECT_LT(report["sturdy.weight"].bits(), 6);
    EXPECT_GT(sqnr(std::get<0>(net->forward(fresh)), first), 20);
    EXPECT_GT(sqnr(std::get<1>(net->forward(fresh)), second), 20);
    EXPECT_THAT(summary_of(report), HasSubstr(std::string("touchy.weight: ") + remedy));
  }
}

TEST_F(SelfCheck, ALossInManyLayersCostsEachOneBit) {
  const at::NoGradGuard no_grad;
  constexpr int kLayers = 10;
  nn::Sequential net;
  for (int i = 0; i < kLayers; ++i)
    net->push_back(linear_of(std::get<0>(at::linalg_qr(at::randn({128, 128}))).contiguous()));
  const Tensor fresh = at::randn({256, 128});
  const Tensor before = net->forward(fresh);
  // With more samples than channels, each layer would undo the errors of those before it.
  const SmashReport report = smash(net, with_data(at::randn({128, 128}))).report();
  for (int i = 0; i < kLayers; ++i) {
    const WeightReport& weight = report[fmt::format("{}.weight", i)];
    EXPECT_THAT(weight.format, HasSubstr("int6"));
    EXPECT_THAT(weight.safeguard, HasSubstr("one more bit"));
  }
  EXPECT_GT(sqnr(net->forward(fresh), before), 20);
}

TEST_F(SelfCheck, ExampleInputsServeWithoutData) {
  Model model = model_of(std::make_shared<Fragile>(0.001));
  model.set_example_inputs({at::randn({64, 64})});
  const SmashReport report = smash(model).report();
  EXPECT_EQ(report["touchy.weight"].format, "f32");
  EXPECT_EQ(report["sturdy.weight"].format, "q8_0");
}

TEST_F(SelfCheck, TheDefaultFailsAndChangesNothingIfNoLayerCanBeRounded) {
  const auto net = std::make_shared<Fragile>(0.001);
  SmashConfig config = with_data(at::randn({256, 64}));
  config.set_target_modules({.include = {"touchy"}});
  try {
    smash(model_of(net), config);
    ADD_FAILURE() << "it did not fail";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::kBudget);
  }
  EXPECT_FALSE(is_packed(net->touchy->weight));
}

TEST_F(SelfCheck, ColumnsOfVeryDifferentSizesAreEvenedOutInAnyLayer) {
  const at::NoGradGuard no_grad;
  nn::Sequential net(nn::Linear(64, 64), nn::Linear(64, 64));
  const Tensor sizes = at::logspace(-2, 3, 64).index({at::randperm(64)});
  const std::vector<Tensor> parameters = net->parameters();
  parameters[0].mul_(sizes.unsqueeze(1));
  parameters[1].mul_(sizes);
  parameters[2].div_(sizes);
  const Tensor x = at::randn({64, 64});
  const Tensor before = net->forward(x);
  EXPECT_THAT(smash(net).report()["1.weight"].safeguard, HasSubstr("evened out"));
  EXPECT_GT(sqnr(net->forward(x), before), 35);
}

TEST_F(SelfCheck, DecayedColumnsOfAStaticLayerAreNotEvenedOut) {
  const at::NoGradGuard no_grad;
  const Tensor sizes = at::ones({64});
  sizes.slice(0, 0, 16).copy_(at::logspace(-6, -2, 16));
  // The small weights have huge inputs, or else ordinary ones.
  for (const bool has_huge_inputs : {true, false}) {
    nn::Sequential net(nn::Conv2d(3, 64, 5), nn::Conv2d(64, 64, 1));
    const std::vector<Tensor> parameters = net->parameters();
    parameters[2].mul_(sizes.view({64, 1, 1}));
    if (has_huge_inputs) parameters[0].div_(sizes.view({64, 1, 1, 1}));
    const Tensor x = at::randn({40, 3, 16, 16});
    const Tensor before = net->forward(x);
    smash(net, with_data(x));
    EXPECT_GT(sqnr(net->forward(x), before), 23);
    const Tensor scales = source_of(parameters[2])->packed->transform().scales.abs();
    const auto spread = (scales.max() / scales.min()).item<double>();
    EXPECT_TRUE(has_huge_inputs ? spread > 1e5 : spread < 100) << spread;
  }
}

TEST_F(SelfCheck, AFeatureThatIsQuietInTheDataStaysEvenedOut) {
  const at::NoGradGuard no_grad;
  auto net = two_layers();
  net->parameters()[0].select(1, 0).div_(1000);
  const Tensor fresh = at::randn({256, 64});
  fresh.select(1, 0).mul_(1000);
  const Tensor before = net->forward(fresh);
  smash(net, with_data(at::randn({1024, 64})));
  EXPECT_GT(sqnr(net->forward(fresh), before), 15);
}

TEST_F(SelfCheck, TinyTensorsAndWavesStayExact) {
  const Tensor steps = at::arange(64, at::kFloat);
  nn::Sequential net(linear_of(at::cos(steps.outer(steps) * 0.049)), nn::Linear(64, 64),
                     nn::Linear(64, 1));
  const SmashReport report = smash(net).report();
  EXPECT_THAT(report["0.weight"].skipped, HasSubstr("fixed numbers"));
  EXPECT_EQ(report["1.weight"].format, "q8_0");
  EXPECT_THAT(report["2.weight"].skipped, HasSubstr("too small"));
}

TEST_F(SelfCheck, AStackOfExpertsInAModuleTreeShrinks) {
  struct Experts : nn::Module {
    Tensor stack = register_parameter("stack", at::randn({4, 64, 64}));
    Tensor forward(const Tensor& x) const { return x.expand({4, -1, -1}).bmm(stack).sum(0); }
  } net;
  const at::NoGradGuard no_grad;
  const Tensor x = at::randn({256, 64});
  const Tensor before = net.forward(x);
  EXPECT_LT(smash(net, with_data(x)).report().bits(), 9);
  EXPECT_GT(sqnr(net.forward(x), before), 35);
}

TEST_F(SelfCheck, TheReportNamesTheKernelThatGroupsGet) {
  for (const auto& [groups, kernel] :
       {std::pair(2, "int8_"), {8, "f32_"}, {32, "dense"}, {64, "f32_"}}) {
    nn::Sequential net(nn::Conv2d(8, 64, 1),
                       nn::Conv2d(nn::Conv2dOptions(64, 64, 5).groups(groups)));
    const WeightReport weight = smash(net).report()["1.weight"];
    EXPECT_THAT(weight.kernel, HasSubstr(kernel));
    EXPECT_EQ(weight.safeguard, "");
  }
}

TEST_F(SelfCheck, APatchEmbeddingKeepsFloatActivationsButAStemDoesNot) {
  for (const int64_t side : {4, 7, 16}) {
    const nn::Conv2d layer(nn::Conv2dOptions(3, 32, side).stride(side));
    EXPECT_THAT(smash(layer).report()["weight"].kernel, HasSubstr(side == 7 ? "int8_" : "f32_"));
  }
}

}  // namespace
}  // namespace torchsmash::testing
