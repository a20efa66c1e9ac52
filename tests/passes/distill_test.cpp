#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

class Distillation : public Seeded {
 protected:
  static std::shared_ptr<Net> make() { return std::make_shared<Net>(); }

  const Tensor x = correlated(2048, 40);
  TemporaryFolder folder;
};

TEST_F(Distillation, LowersTheErrorOnUnseenDataInEveryWay) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"rtn:bits=3"}, "scales"},
      {{"hadamard", "hqq:bits=2,group_size=16"}, "auto"},
      {{"rtn:bits=3"}, "adapters"},
      {{"rtn:bits=2,codebook=trellis"}, "adapters"},
      {{"rtn:bits=2,symmetric=false"}, "weights"},
      {{"magnitude", "rtn:codebook=iq4_nl"}, "weights"},
      {{"magnitude:pattern=2:4"}, "auto"},
      {{"structured:repair=false"}, "auto"},
      {{"rtn:bits=2", "low_rank:rank=2"}, "auto"}};
  for (auto [recipe, train] : cases) {
    const double before = held_out_error(make, recipe, x);
    recipe.push_back("distill:loss=error,learning_rate=0.02,train=" + train);
    EXPECT_LT(held_out_error(make, recipe, x), 0.8 * before) << recipe[0] << ' ' << train;
  }
}

TEST_F(Distillation, ReportsWhatTheSavedModelDoes) {
  const auto net = make();
  const Tensor held_out = x.slice(0, 7 * 32, 8 * 32);
  const Tensor taught = net->forward(held_out).log_softmax(1);
  const SmashedModel smashed =
      smash(net, config_of({"rtn:bits=2", "distill:rank=2,loss=kl"}, x.slice(0, 0, 8 * 32)));
  smashed.save(folder / "net");
  Net fresh;
  load(fresh, folder / "net");
  const Tensor divergence =
      (taught.exp() * (taught - fresh.forward(held_out).log_softmax(1))).sum(1).mean();
  const SmashReport report = smashed.report();
  EXPECT_EQ(report.recovery->distance, "kl");
  EXPECT_NEAR(report.recovery->after, divergence.item<double>(), 1e-6);
  EXPECT_LT(report.recovery->after, report.recovery->before);
  EXPECT_EQ(report["first.weight"].algorithm, "rtn+distill");
  EXPECT_EQ(report["first.weight"].format, "int2-g32+rank2");
  EXPECT_EQ(inspect(folder / "net").bytes(), report.bytes());
}

TEST_F(Distillation, KeepsPrunedWeightsAtZero) {
  for (const char* rounding : {"half", "rtn:bits=3", "hqq:bits=3"}) {
    const auto net = make();
    const Tensor groups = net->first->weight.detach().abs().view({-1, 4});
    const Tensor pruned =
        groups.le(std::get<0>(groups.kthvalue(2, 1, /*keepdim=*/true))).view({64, 40});
    const SmashReport report = smash(net, config_of({"magnitude:pattern=2:4", rounding,
                                                     "distill:train=weights,learning_rate=0.05"},
                                                    x))
                                   .report();
    EXPECT_GT(report.recovery->best_step, 0);
    EXPECT_EQ(dense(net->first->weight).masked_select(pruned).count_nonzero().item<int64_t>(), 0)
        << rounding;
  }
}

TEST_F(Distillation, KeepsTheStartIfNoStepIsBetter) {
  const auto after = [&](const std::vector<std::string>& recipe) {
    at::manual_seed(3);
    const auto net = make();
    const SmashReport report = smash(net, config_of(recipe, x)).report();
    return std::pair(net->forward(x), report);
  };
  const auto [output, report] = after({"rtn:bits=8", "distill:learning_rate=1,steps=4"});
  EXPECT_TRUE(output.equal(after({"rtn:bits=8"}).first));
  EXPECT_EQ(report.recovery->best_step, 0);
  EXPECT_THAT(report.warnings, ::testing::Contains(HasSubstr("changed nothing")));
}

TEST_F(Distillation, LeavesModesGradientsAndTheGeneratorAlone) {
  const auto net = make();
  net->train();
  net->norm->weight.set_requires_grad(false);
  const Tensor mean = net->norm->running_mean.clone();
  const Tensor expected = (at::manual_seed(5), at::rand({3}));
  at::manual_seed(5);
  smash(net, config_of({"rtn:bits=3", "distill:steps=4,train=adapters"}, x));
  EXPECT_TRUE(at::rand({3}).equal(expected));
  EXPECT_TRUE(net->is_training());
  EXPECT_FALSE(net->norm->weight.requires_grad());
  EXPECT_FALSE(net->first->bias.grad().defined());
  EXPECT_TRUE(net->norm->running_mean.equal(mean));
}

TEST_F(Distillation, TakesTheLossAsATypedOption) {
  EXPECT_EQ(SmashConfig().add(Distill{}).get("distill.loss"), "auto");
  EXPECT_EQ(SmashConfig().add(Distill{.loss = Distill::Loss::kKl}).get("distill.loss"), "kl");
  EXPECT_EQ(SmashConfig().add(Distill{.loss = Distill::Loss::kError}).get("distill.loss"), "error");
}

TEST_F(Distillation, SaysWhatItLacks) {
  const auto error_with = [](const std::vector<std::string>& recipe, const Tensor& inputs) {
    return error_of([&] { smash(make(), config_of(recipe, inputs)); });
  };
  EXPECT_THAT(error_with({"distill"}, x), HasSubstr("nothing to recover"));
  EXPECT_THAT(error_with({"rtn", "distill"}, x.slice(0, 0, 32)), HasSubstr("two batches"));
  EXPECT_THAT(error_with({"rtn", "distill", "mixed_precision:max_size=1MB"}, x),
              HasSubstr("save its plan"));
}

}  // namespace
}  // namespace torchsmash::testing
