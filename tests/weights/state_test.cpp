// What surrounds a packed or masked model: other threads, forks, autocast, views and reloading.

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>
#include <thread>

#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

using State = Seeded;

struct Transposed : nn::Module {
  Tensor weight = register_parameter("weight", at::randn({64, 64}));
  Tensor view = weight.t();
  Tensor forward(const Tensor& x) const { return x.mm(view); }
};

TEST_F(State, AViewThatWouldGoStaleIsRefused) {
  const TemporaryFolder folder;
  Transposed net;
  EXPECT_THAT(error_of([&] { smash(net, SmashConfig().set_strict(true)); }), HasSubstr("strict"));
  auto layer = linear_of(at::randn({64, 64}));
  smash(layer).save(folder / "packed");
  EXPECT_THAT(error_of([&] { load(net, folder / "packed"); }), HasSubstr("a view"));
  EXPECT_FALSE(is_packed(net.weight));
}

TEST_F(State, ADepthwiseConvolutionFollowsItsSlimmedWeight) {
  const TemporaryFolder folder;
  const auto make = [] {
    return nn::Sequential(nn::Conv2d(8, 64, 1), nn::Conv2d(nn::Conv2dOptions(64, 64, 3).groups(64)),
                          nn::Conv2d(64, 8, 1));
  };
  auto net = make();
  const Tensor x = at::randn({4, 8, 9, 9});
  const Tensor before = net->forward(x).detach();
  const SmashConfig config = config_of({"structured:sparsity=0.5"}, x);
  preview(net, config);
  EXPECT_TRUE(net->forward(x).equal(before));
  smash(net, config).save(folder / "slim");
  EXPECT_EQ(net->parameters()[2].size(0), 32);
  auto fresh = make();
  load(*fresh, folder / "slim");
  EXPECT_TRUE(fresh->forward(x).equal(net->forward(x)));
}

TEST_F(State, FloatsOverAPackedModuleTrainAgain) {
  const TemporaryFolder folder;
  nn::Sequential net(nn::Linear(64, 64), nn::Linear(64, 64));
  const Tensor frozen = net->parameters()[2].requires_grad_(false);
  save(*net, folder / "floats");
  for (const bool loads : {true, false}) {
    smash(net);
    if (loads) load(*net, folder / "floats");
    unpack(*net);
    EXPECT_TRUE(net->parameters()[0].requires_grad());
    EXPECT_FALSE(frozen.requires_grad());
  }
}

TEST_F(State, UnpackRefusesToDropThresholds) {
  nn::Linear layer(64, 64);
  smash(layer, config_of({"activation_sparsity"}, at::randn({64, 64})));
  EXPECT_THAT(error_of([&] { unpack(*layer); }), HasSubstr("'weight' has input thresholds"));
  EXPECT_TRUE(is_packed(layer->weight));
}

TEST_F(State, AnotherThreadsDrawsNeverRepeat) {
  std::multiset<double> draws;
  const Model model = function([&](const Tensor& x) {
    std::jthread([&] { draws.insert(at::rand({1}, at::kDouble).item<double>()); }).join();
    return x + at::rand_like(x);
  });
  EvaluationAgent agent(Task("sqnr", DataModule::from_tensors(at::ones({8, 4}), {}, 1)));
  agent.evaluate(model);
  EXPECT_EQ(agent.evaluate(model)["sqnr"].value, INFINITY);
  EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), 16);
}

TEST_F(State, ANegatedViewKeepsItsSign) {
  const at::NoGradGuard no_grad;
  nn::Linear linear(64, 64);
  nn::Conv1d convolution(64, 64, 3);
  smash(linear);
  smash(convolution);
  const Tensor x = at::randn({2, 64, 64});
  EXPECT_TRUE(linear(at::_neg_view(x)).equal(linear(-x)));
  EXPECT_TRUE(convolution(at::_neg_view(x)).equal(convolution(-x)));
}

TEST_F(State, ConvolutionsRunUnderAutocast) {
  const at::NoGradGuard no_grad;
  nn::Sequential net(nn::Conv2d(16, 16, 3), nn::Conv2d(16, 16, 3), nn::Conv2d(16, 16, 3));
  const Tensor masked = net->parameters()[4];
  smash(net, SmashConfig().set_target_modules({.include = {"1"}}));
  mask(masked, at::rand_like(masked).gt(0.5));
  const Tensor x = at::randn({2, 16, 9, 9});
  const Tensor expected = net->forward(x);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto restore =
      c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCPU, false); });
  const Tensor output = net->forward(x);
  EXPECT_EQ(output.scalar_type(), at::kBFloat16);
  EXPECT_LT(relative_error(output.to(at::kFloat), expected), 0.03);
}

TEST_F(State, LinearLayersRunPackedUnderAutocast) {
  const at::NoGradGuard no_grad;
  nn::Sequential net(nn::Linear(64, 64), nn::Linear(64, 64), nn::Linear(64, 64));
  const SmashedModel smashed = smash(net, SmashConfig().set_target_modules({.exclude = {"1"}}));
  const Tensor x = at::randn({2, 64});
  const Tensor expected = net->forward(x);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto restore =
      c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCPU, false); });
  EXPECT_EQ(net[0]->as<nn::Linear>()->forward(x).scalar_type(), at::kBFloat16);
  EXPECT_LT(relative_error(net->forward(x).to(at::kFloat), expected), 0.03);
  EXPECT_EQ(smashed.report().dense_fallbacks(), 0);
}

TEST_F(State, ABatcherServesAForkedProcess) {
  const Batcher batcher([](const std::vector<Tensor>& x) { return c10::IValue(2 * x[0]); });
  const auto doubles = [&] {
    return batcher.forward({at::ones({1, 2})}).toTensor().eq(2).all().item<bool>();
  };
  ASSERT_TRUE(doubles());
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(20);
    ::_exit(doubles() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace torchsmash::testing
