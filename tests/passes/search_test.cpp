#include <fmt/format.h>

#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

using MixedPrecisionTest = Seeded;

/// A branch, and a residual connection around it.
struct Branching : nn::Module {
  Branching()
      : stem(
            register_module("stem", nn::Conv2d(nn::Conv2dOptions(4, 8, 3).padding(1).bias(false)))),
        left(register_module("left", nn::Conv2d(nn::Conv2dOptions(8, 32, 1).bias(false)))),
        right(register_module("right",
                              nn::Conv2d(nn::Conv2dOptions(8, 8, 3).padding(1).bias(false)))),
        back(register_module("back", nn::Conv2d(nn::Conv2dOptions(32, 8, 1).bias(false)))),
        head(register_module("head", nn::Linear(8 * 36, 10))) {}

  Tensor forward(const Tensor& x) {
    const Tensor trunk = stem(x).relu();
    const Tensor wide = left(trunk).relu_();
    const Tensor side = right(trunk);
    const Tensor both = back(wide) + side;
    return head((both + trunk).flatten(1));
  }

  nn::Conv2d stem, left, right, back;
  nn::Linear head;
};

TEST_F(MixedPrecisionTest, UtilizationFollowsItsDefinitions) {
  const auto net = std::make_shared<Branching>();
  const DataModule data = DataModule::from_tensors(at::randn({64, 4, 6, 6}), {}, 16);
  const Utilization plain = utilization(net, data);
  EXPECT_EQ(plain.weights, 4 * (288 + 256 + 576 + 256 + 2880 + 10));
  EXPECT_EQ(plain.largest_activation, 4 * 32 * 36);
  // While `back` runs: the trunk, the wide tensor, the side branch, and its own output.
  EXPECT_EQ(plain.peak_activations, 4 * (8 + 32 + 8 + 8) * 36);
  EXPECT_EQ(plain.total, plain.weights + plain.peak_activations);
  EXPECT_EQ(plain.bops, (36 * (288 + 256 + 576 + 256) + 2880) * 32 * 32);

  const Plan plan{{{"left", {.bits = 8, .group_size = 8, .activation_bits = 8}},
                   {"back", {.bits = 4, .group_size = 16, .activation_bits = 4}},
                   {"head", {.bits = 4, .group_size = 32, .pattern = {2, 4}}}}};
  const Utilization small =
      utilization(net, SmashConfig()
                           .add("rtn:activations=float,exclude=stem,exclude=right")
                           .set_plan(plan)
                           .add_data(data));
  // Codes, f16 scales, and corrected biases or the places of what 2:4 keeps.
  EXPECT_EQ(small.weights, 4 * (288 + 576 + 10) + (256 + 2 * 32 + 4 * 32) + (128 + 2 * 16 + 4 * 8) +
                               (720 + 2 * 90 + 360));
  // The wide tensor now has 4 bits. The trunk stays float, as a sum reads it too.
  EXPECT_EQ(small.largest_activation, 4 * 8 * 36);
  EXPECT_EQ(small.peak_activations, 3 * 4 * 8 * 36 + 4 * 8 * 36);
  EXPECT_EQ(small.bops, 36 * ((288 + 576) * 32 * 32 + 256 * 8 * 8 + 256 * 4 * 4) + 1440 * 4 * 32);
  EXPECT_FALSE(is_packed(net->head->weight));
}

/// The same weights each time. The last layer is small, and matters most.
std::shared_ptr<Net> make_net() {
  at::manual_seed(3);
  auto net = std::make_shared<Net>(128);
  const at::NoGradGuard no_grad;
  net->rest[2]->as<nn::Linear>()->weight.mul_(8);
  return net;
}

SmashConfig searching(const std::string& options,
                      const std::vector<std::string>& others = {"rtn"}) {
  at::manual_seed(4);
  return config_of(others, correlated(256, 40)).add("mixed_precision:" + options);
}

int64_t saved_bytes(const SmashedModel& smashed) {
  const TemporaryFolder folder;
  smashed.save(folder / "net");
  return static_cast<int64_t>(std::filesystem::file_size(folder / "net"));
}

std::string budget_error(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::kBudget) << error.what();
    return error.what();
  }
  return "no error";
}

TEST_F(MixedPrecisionTest, TheFileFitsAndNoUpgradeWould) {
  for (const int64_t most : {12500, 13500, 15000, 16001}) {
    const SmashConfig config =
        searching(fmt::format("max_size={},bits=2/3/4/6/8,group_size=32,codebook=none", most));
    const SmashedModel smashed = smash(make_net(), config);
    const SmashReport report = smashed.report();
    EXPECT_LE(saved_bytes(smashed), most);
    EXPECT_EQ(saved_bytes(smashed), report.search->chosen.file_bytes);
    for (const auto& [name, choice] : report.plan->layers) {
      if (choice.bits == 8) continue;
      Plan better = *report.plan;
      better.layers[name].bits += choice.bits < 4 ? 1 : 2;
      // Its tensors alone take more than the room that is left, but for a few letters of the
      // header.
      const int64_t growth =
          preview(make_net(), SmashConfig().add("rtn").set_plan(better)).bytes() - report.bytes();
      EXPECT_GT(saved_bytes(smashed) + growth + 24, most) << name;
    }
    EXPECT_TRUE(
        std::ranges::is_sorted(report.search->curve, std::greater(), &SearchReport::Point::loss));
    EXPECT_GT(report.search->curve.size(), 4);
  }
}

TEST_F(MixedPrecisionTest, AnImpossibleBudgetNamesTheLeastThatWorks) {
  const auto net = make_net();
  const auto refusal = [&](const std::string& options) {
    return budget_error([&] { smash(net, searching(options)); });
  };
  const auto least_in = [](const std::string& message) {
    return std::stoll(message.substr(message.find("the least is ") + 13));
  };
  EXPECT_THAT(refusal("max_size=1"), HasSubstr("'rest.0.weight'"));
  EXPECT_THAT(refusal("max_weights=1,bits=2/4,group_size=32"), HasSubstr("'rest.0.weight' ("));
  EXPECT_THAT(refusal("max_activation=1"), HasSubstr("held up by the "));
  EXPECT_THAT(refusal("max_latency=1us"), HasSubstr("max_latency"));
  EXPECT_FALSE(is_packed(net->first->weight));
  EXPECT_TRUE(net->first->weight.requires_grad());
  for (const std::string budget :
       {"max_weights=", "max_bops=", "max_peak=", "max_total=", "max_size="}) {
    // The budget's own digits are in the file too.
    const int64_t least = least_in(refusal(budget + (budget == "max_size=" ? "1000" : "1")));
    EXPECT_THAT(refusal(budget + std::to_string(least - 1)), HasSubstr(std::to_string(least)));
    EXPECT_NO_THROW(smash(make_net(), searching(budget + std::to_string(least)))) << budget;
  }
  const SmashedModel roomy = smash(make_net(), searching("max_size=1GB"));
  EXPECT_EQ(roomy.report().plan->layers.at("first.weight").bits, 16);
}

TEST_F(MixedPrecisionTest, AnImpossibleBudgetFailsBeforeAnyCandidateIsScored) {
  int scored = 0;
  SmashConfig config = searching("max_size=1");
  config.set_distance([&](const Tensor&, const Tensor&) { return ++scored; });
  EXPECT_THAT(budget_error([&] { smash(make_net(), config); }), HasSubstr("the least is"));
  EXPECT_EQ(scored, 0);
}

TEST_F(MixedPrecisionTest, APlanBeatsUniformBitsAndReplays) {
  at::manual_seed(4);
  const Tensor x = correlated(256, 40);
  const Tensor expected = make_net()->forward(x);
  for (const std::string quantizer : {"rtn", "hqq", "gptq", "awq"}) {
    const auto uniform = make_net();
    const int64_t bytes = smash(uniform, config_of({quantizer + ":bits=4"}, x)).report().bytes();
    for (const char* mode : {"measured", "estimated"}) {
      const auto net = make_net();
      const SmashReport report =
          smash(net,
                searching(fmt::format("max_weights={},bits=3/4/5/6,distance=error,sensitivity={}",
                                      bytes, mode),
                          {quantizer}))
              .report();
      EXPECT_LE(report.bytes(), bytes);
      EXPECT_LT(relative_error(net->forward(x), expected),
                relative_error(uniform->forward(x), expected))
          << quantizer << mode;

      const TemporaryFolder folder;
      report.plan->save(folder / "plan.json");
      const auto replayed = make_net();
      smash(replayed, searching("plan=" + (folder / "plan.json").string(), {quantizer}));
      EXPECT_TRUE(replayed->forward(x).equal(net->forward(x)));
    }
  }
}

TEST_F(MixedPrecisionTest, ChoosesSparsityAndActivationBitsWithTheFormat) {
  const auto net = make_net();
  const double dense_bops = utilization(net, config_of({"rtn:bits=4"}, correlated(8, 40))).bops;
  const SmashConfig config = searching(
      fmt::format("max_bops={},bits=4/8,group_size=32,activation_bits=none/6", 0.45 * dense_bops),
      {"wanda:pattern=2:4", "gptq"});
  const SmashReport report = smash(net, config).report();
  const Utilization used = utilization(net, config.data());
  EXPECT_LE(used.bops, 0.45 * dense_bops);
  EXPECT_EQ(used.bops, report.search->utilization.bops);
  EXPECT_EQ(report["rest.0.weight"].algorithm, "wanda+gptq+static_activations");
  EXPECT_EQ(report["rest.0.weight"].sparsity(), 0.5);
}

TEST_F(MixedPrecisionTest, ACandidateThatScoresNanIsDroppedAndReported) {
  const auto net = make_net();
  SmashConfig config = searching("max_weights=7000,bits=2/3/4,group_size=row,codebook=none");
  config.set_distance([&](const Tensor& original, const Tensor& changed) {
    const Source* first = source_of(net->first->weight);
    return first != nullptr && first->packed->bits() == 2 ? NAN : relative_error(changed, original);
  });
  const SmashReport report = smash(net, config).report();
  EXPECT_GT(report.plan->layers.at("first.weight").bits, 2);
  EXPECT_THAT(report.warnings, ::testing::Contains(AllOf(HasSubstr("'first.weight' scores NaN"),
                                                         HasSubstr("\"bits\":2"))));
  EXPECT_EQ(report.search->distance, "custom");
}

TEST_F(MixedPrecisionTest, NanNeverPassesMaxDrop) {
  const auto net = make_net();
  const Model fragile(net, [&](const Tensor& x) {
    const Source* first = source_of(net->first->weight);
    const bool breaks = first != nullptr && first->packed != nullptr && first->packed->bits() == 2;
    return net->forward(x) * (breaks ? NAN : 1);
  });
  // Any finite loss is allowed, and the distance makes light of NaN.
  const auto gated = [](const std::string& bits) {
    return searching("max_drop=kl_divergence=1e6,group_size=32,codebook=none,bits=" + bits)
        .set_distance([](const Tensor&, const Tensor& changed) {
          return changed.isnan().any().item<bool>() ? 1.0 : 0.0;
        });
  };
  EXPECT_THAT(error_of([&] { smash(fragile, gated("2")); }), HasSubstr("scores NaN"));
  EXPECT_EQ(smash(fragile, gated("2/4")).report().plan->layers.at("first.weight").bits, 4);
}

TEST_F(MixedPrecisionTest, AWeightThatTheDataMissesIsNotSacrificed) {
  const auto net = make_net();
  net->register_module("spare", nn::Linear(64, 64));
  const SmashReport report = smash(net, searching("max_size=1MB,bits=2/8")).report();
  EXPECT_EQ(report.plan->layers.at("spare.weight").bits, 8);
  EXPECT_THAT(report.warnings, ::testing::Contains(HasSubstr("'spare.weight' has no effect")));
}

TEST_F(MixedPrecisionTest, MaxDropFindsASmallModelThatPassesOnHeldOutData) {
  const Tensor held_out = correlated(128, 40);
  const DataModule data = DataModule::from_splits({}, DataModule::from_tensors(correlated(128, 40)),
                                                  DataModule::from_tensors(held_out));
  const auto run = [&](const std::shared_ptr<Net>& net, const std::string& options) {
    return smash(net, SmashConfig()
                          .add("rtn")
                          .add("mixed_precision:group_size=32," + options)
                          .add_data(data))
        .report();
  };
  int64_t looser = 0;
  for (const double most : {1e-2, 1e-3, 1e-4}) {
    const auto net = make_net();
    EvaluationAgent agent(Task("kl_divergence", data));
    agent.evaluate(net);
    const SmashReport report = run(net, fmt::format("max_drop=kl_divergence={}", most));
    const double found = agent.evaluate(net)["kl_divergence"].value;
    EXPECT_EQ(report.search->quality["value"], found);
    EXPECT_THAT(found, AllOf(::testing::Le(most), ::testing::Gt(most / 4)));
    EXPECT_GT(report.bytes(), std::exchange(looser, report.bytes()));
  }
  EXPECT_GE(run(make_net(), "max_drop=top1_agreement=5%").search->quality["value"], 0.95);
  EXPECT_THAT(budget_error([&] { run(make_net(), "max_drop=kl_divergence=1e-9,bits=2/4"); }),
              HasSubstr("even the best plan"));
  EXPECT_THAT(error_of([&] { run(make_net(), "max_drop=kl_divergence=1%"); }),
              HasSubstr("plain amount"));
}

TEST_F(MixedPrecisionTest, TrialsLeaveMasksAndGradientsAlone) {
  const auto net = make_net();
  mask(net->first->weight, at::rand({128, 40}) > 0.5);
  const Tensor x = at::randn({4, 40});
  net->forward(x).sum().backward();
  const Tensor gradient = net->first->weight.grad().clone();
  const Tensor before = net->forward(x);
  preview(net, searching("max_weights=8000,bits=2/4"));
  EXPECT_TRUE(net->forward(x).equal(before));
  net->forward(x).sum().backward();
  EXPECT_TRUE(close(net->first->weight.grad(), 2 * gradient));
}

TEST_F(MixedPrecisionTest, NamesWhatIsWrongWithAPlanOrARequest) {
  const auto replaying = [](const char* layers) {
    return error_of([&] {
      smash(make_net(),
            SmashConfig().set_plan(Plan::from_json({{"layers", nlohmann::json::parse(layers)}})));
    });
  };
  EXPECT_THAT(replaying(R"({"frist.weight": {"bits": 4}})"),
              HasSubstr("did you mean \"first.weight\""));
  EXPECT_THAT(replaying(R"({"first": {"bits": 9}})"), HasSubstr("2 to 8 or 16"));
  EXPECT_THAT(replaying(R"({"first": {"bits": 3, "codebook": "nf4"}})"), HasSubstr("means 4 bits"));
  EXPECT_THAT(replaying(R"({"first": {"bits": 4, "activation_bits": 8}})"),
              HasSubstr("needs calibration data"));
  EXPECT_THAT(replaying(R"({"first.bias": {"bits": 4}})"), HasSubstr("no quantizer takes"));
  EXPECT_THAT(error_of([] { Plan::from_json({{"version", 2}}); }), HasSubstr("version 2"));
  EXPECT_THAT(error_of([] { searching("max_size=80 parsecs"); }), HasSubstr("such as 80MB"));
  EXPECT_THAT(error_of([] { smash(make_net(), searching("bits=4")); }),
              HasSubstr("a plan or a budget"));
  EXPECT_THAT(error_of([] { smash(make_net(), searching("max_size=1MB", {"rtn:bits=4"})); }),
              HasSubstr("chooses the bits"));
  EXPECT_THAT(
      error_of([] { smash(make_net(), SmashConfig().add(MixedPrecision{.max_size = 1e6})); }),
      HasSubstr("needs calibration data"));
}

}  // namespace
}  // namespace torchsmash::testing
