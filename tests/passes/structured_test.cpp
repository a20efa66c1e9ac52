// tests/oracle/test_rewrites.py compares pruned TorchScript with models that PyTorch masked.
#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class Channels : public Seeded {
 protected:
  const Tensor x = correlated(512, 40);
  TemporaryFolder folder;
};

/// Three layers, with any code between the first two.
struct Chain : nn::Module {
  explicit Chain(std::function<Tensor(Chain&, const Tensor&)> code) : between(std::move(code)) {}

  Tensor forward(const Tensor& x) { return c(b(between(*this, a(x))).relu()); }

  std::function<Tensor(Chain&, const Tensor&)> between;
  nn::Linear a = register_module("a", nn::Linear(40, 32));
  nn::Linear b = register_module("b", nn::Linear(32, 16));
  nn::Linear c = register_module("c", nn::Linear(16, 5));
};

TEST_F(Channels, ThatDoNothingGoFirst) {
  for (const std::string importance : {"magnitude", "taylor"}) {
    const auto net = std::make_shared<Net>();
    net->rest[0]->as<nn::Linear>()->weight.detach().slice(1, 1, 64, 4).zero_();
    const Tensor expected = net->forward(x);
    const SmashReport report =
        smash(net, config_of({"structured:include=first,repair=false,importance=" + importance}, x))
            .report();
    EXPECT_THAT(net->first->weight.sizes(), ElementsAre(48, 40));
    EXPECT_THAT(net->norm->running_var.sizes(), ElementsAre(48));
    EXPECT_TRUE(close(net->forward(x), expected)) << importance;
    EXPECT_EQ(report["first.weight"].original_bytes, 4 * 64 * 40);
    EXPECT_EQ(report["first.weight"].bytes, 4 * 48 * 40);
    EXPECT_EQ(report.slimming->macs_before - report.slimming->macs_after, 32 * 16 * (40 + 48));
  }
}

TEST_F(Channels, AreMadeUpForByLeastSquares) {
  const auto make = [] { return std::make_shared<Net>(); };
  EXPECT_LT(held_out_error(make, {"structured:include=first"}, x),
            0.2 * held_out_error(make, {"structured:include=first,repair=false"}, x));
}

TEST_F(Channels, GoUntilAShareOfTheMacsIsRemoved) {
  const SmashReport report =
      preview(std::make_shared<Net>(), config_of({"structured:macs=0.4,multiple=1"}, x));
  const double left = static_cast<double>(report.slimming->macs_after) /
                      static_cast<double>(report.slimming->macs_before);
  EXPECT_THAT(left, AllOf(::testing::Le(0.6), ::testing::Gt(0.57)));
  EXPECT_THAT(
      error_of([&] { preview(std::make_shared<Net>(), config_of({"structured:macs=0.99"}, x)); }),
      HasSubstr("at most"));
}

TEST_F(Channels, StayWithAReasonWhereThatIsNotProvedSafe) {
  const std::vector<std::pair<std::function<Tensor(Chain&, const Tensor&)>, std::string>> cases = {
      {[](Chain&, const Tensor& h) { return at::layer_norm(h, {32}); }, "aten::layer_norm"},
      {[](Chain&, const Tensor& h) { return h.softmax(1); }, "aten::softmax"},
      {[](Chain&, const Tensor& h) { return h.view({-1, 4, 8}).flatten(1); }, "aten::view"},
      {[](Chain&, const Tensor& h) { return h * at::arange(32); }, "fixed size in aten::mul"},
      {[](Chain&, const Tensor& h) { return h.view({-1, 32}); }, "the model's code"},
      {[](Chain&, const Tensor& h) { return h / h.size(1); }, "the model's code"},
      {[](Chain& net, const Tensor& h) { return h * net.a->weight.norm(); }, "aten::norm"}};
  for (const auto& [code, reason] : cases) {
    const auto net = std::make_shared<Chain>(code);
    const SmashReport report = smash(net, config_of({"structured"}, x)).report();
    EXPECT_THAT(net->b->weight.sizes(), ElementsAre(12, 32)) << reason;
    EXPECT_THAT(report["a.weight"].skipped, HasSubstr(reason));
    EXPECT_THAT(report.warnings, Contains(AllOf(HasSubstr("'a'"), HasSubstr(reason))));
    EXPECT_THAT(error_of([&] { smash(net, config_of({"structured"}, x).set_strict(true)); }),
                HasSubstr("strict"));
  }
}

TEST_F(Channels, StayIfAnyOutputDependsOnTheirNumber) {
  Chain net([](Chain&, const Tensor& h) { return h; });
  const Model model(net, [&](const Tensor& in) {
    return std::tuple(net.forward(in), net.forward(in) / net.a(in).size(1));
  });
  EXPECT_THAT(smash(model, config_of({"structured"}, x)).report()["a.weight"].skipped,
              HasSubstr("the model's code"));
}

TEST_F(Channels, StayIfAnUnusedLayerCouldReadThem) {
  const auto net = std::make_shared<Chain>([](Chain&, const Tensor& h) { return h; });
  net->register_module("other_branch", nn::Linear(32, 3));
  EXPECT_THAT(smash(net, config_of({"structured"}, x)).report()["a.weight"].skipped,
              HasSubstr("other_branch"));
}

TEST_F(Channels, ResizeAFreshModuleAndNoOther) {
  for (const std::vector<std::string>& recipe :
       {std::vector<std::string>{"structured"}, {"structured", "gptq"}}) {
    const auto net = std::make_shared<Net>();
    save(*net, folder / "whole");
    const Tensor whole = net->forward(x);
    const SmashedModel smashed = smash(net, config_of(recipe, x));
    EXPECT_THAT(other_warnings(smashed.report()), IsEmpty());
    smashed.save(folder / "small");
    Net fresh;
    load(fresh, folder / "small");
    save(fresh, folder / "again");
    Net another;
    load(another, folder / "again");
    EXPECT_TRUE(another.forward(x).equal(net->forward(x)));

    Net wider(80);
    EXPECT_THAT(error_of([&] { load(wider, folder / "small"); }),
                HasSubstr("[80, 40] in the model"));
    load(fresh, folder / "whole");
    EXPECT_TRUE(close(fresh.forward(x), whole));
  }
}

TEST_F(Channels, LeaveAModelThatTrains) {
  const auto net = std::make_shared<Net>();
  net->forward(x).sum().backward();
  smash(net, config_of({"structured:importance=taylor"}, x));
  EXPECT_FALSE(net->first->weight.grad().defined());
  net->forward(x).sum().backward();
  EXPECT_THAT(net->first->weight.grad().sizes(), ElementsAre(48, 40));
}

TEST_F(Channels, ComeBackWhenALaterStepFails) {
  const auto net = std::make_shared<Net>();
  const Tensor expected = net->forward(x);
  const auto cancel = [](const Progress& progress) {
    if (progress.stage == "Compressing") throw Error(Error::Kind::kSystem, "cancelled");
  };
  EXPECT_EQ(error_of([&] { smash(net, config_of({"structured", "rtn"}, x), cancel); }),
            "cancelled");
  EXPECT_TRUE(net->forward(x).equal(expected));
  EXPECT_THAT(error_of([&] { smash(net, SmashConfig().add(Structured{})); }),
              HasSubstr("needs data"));
}

TEST_F(Channels, AreCountedInASizeBudget) {
  const auto net = std::make_shared<Net>(256);
  smash(net, config_of({"structured:sparsity=0.5", "rtn", "mixed_precision:max_size=14000"}, x))
      .save(folder / "net");
  EXPECT_LE(std::filesystem::file_size(folder / "net"), 14000);
  EXPECT_EQ(net->first->weight.size(0), 128);
}

}  // namespace
}  // namespace torchsmash::testing
