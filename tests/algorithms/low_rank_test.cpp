#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

class LowRankFactors : public Seeded {
 protected:
  const at::NoGradGuard no_grad;
  TemporaryFolder folder;
};

TEST_F(LowRankFactors, ReachTheLeastOutputErrorOfTheirRank) {
  for (const int64_t rows : {24, 96}) {
    const Tensor weight = at::randn({rows, 48});
    const Tensor x = correlated(512, 48);
    nn::Linear layer = linear_of(weight);
    const SmashReport report = smash(layer, config_of({"low_rank:rank=8"}, x)).report();
    EXPECT_EQ(report["weight"].format, "rank8");
    EXPECT_EQ(report["weight"].bytes, 16 * (rows + 48));
    // By Eckart and Young, on the outputs themselves.
    const Tensor outputs = x.mm(weight.t());
    const Tensor values = at::linalg_svdvals(outputs.to(at::kDouble));
    const auto least = (values.slice(0, 8).norm() / values.norm()).item<double>();
    EXPECT_NEAR(relative_error(layer(x), outputs), least, 1e-3 * least);
  }
}

TEST_F(LowRankFactors, CorrectEveryQuantizerAndPruner) {
  const auto make = [] { return nn::Linear(64, 96); };
  const Tensor x = correlated(1024, 64);
  const std::vector<std::vector<std::string>> recipes = {
      {"rtn:bits=3"},
      {"gptq:bits=2,drift=true"},
      {"hadamard", "hqq:bits=3"},
      {"awq:bits=3"},
      {"magnitude:pattern=2:4"},
      {"magnitude", "rtn:bits=3,offset=true", "static_activations"}};
  for (std::vector<std::string> recipe : recipes) {
    const double plain = held_out_error(make, recipe, x);
    recipe.emplace_back("low_rank:rank=12");
    EXPECT_LT(held_out_error(make, recipe, x), 0.92 * plain) << recipe[0];
  }
}

TEST_F(LowRankFactors, AreCountedSavedAndLoaded) {
  const auto net = std::make_shared<Net>();
  const Tensor x = correlated(256, 40);
  const int64_t codes = preview(net, config_of({"rtn:bits=3"}, x))["first.weight"].bytes;
  const SmashedModel smashed =
      smash(net, config_of({"rtn:bits=3,include=first", "low_rank:rank=4"}, x));
  const WeightReport first = smashed.report()["first.weight"];
  EXPECT_EQ(first.format, "int3-g32+rank4");
  EXPECT_EQ(first.bytes - codes, 2 * 4 * (64 + 40));
  smashed.save(folder / "net");
  Net fresh;
  load(fresh, folder / "net");
  EXPECT_TRUE(fresh.forward(x).equal(net->forward(x)));
  EXPECT_EQ(inspect(folder / "net").bytes(), smashed.report().bytes());
  EXPECT_EQ(inspect(folder / "net")["rest.0.weight"].format, "rank4");

  export_float(folder / "net", folder / "float");
  load(fresh, folder / "float");
  EXPECT_TRUE(close(fresh.first->weight, stored(net->first->weight).dequantize()));
}

TEST_F(LowRankFactors, RunInEveryKindOfLayerAsTheirDenseValuesDo) {
  for (const bool has_values : {false, true}) {
    const auto pack_factors = [&](const Tensor& weight) {
      CompressedWeight parts{
          .shape = weight.sizes().vec(), .axes = matrix_axes(weight.dim(), 0), .bits = 0};
      if (has_values) parts = quantize_to_nearest(weight, parts.axes, {});
      parts.activations = Activations::kFloat;
      parts.low_rank_up = (0.1 * at::randn({parts.rows(), 3})).to(at::kHalf);
      parts.low_rank_down = at::randn({3, parts.columns()}).to(at::kHalf);
      pack(weight, parts);
      return parts.dequantize();
    };
    for (const int64_t groups : {1, 2, 32}) {
      nn::Conv2d conv(nn::Conv2dOptions(32, 32, 3).stride(2).padding(1).groups(groups));
      const Tensor values = pack_factors(conv->weight);
      const Tensor image = at::randn({2, 32, 7, 6});
      EXPECT_TRUE(close(conv(image), at::conv2d(image, values, conv->bias, 2, 1, 1, groups)))
          << groups;
      EXPECT_EQ(calls_of(conv->weight).dense, 0);
    }
    nn::EmbeddingBag bag(50, 24);
    const Tensor table = pack_factors(bag->weight);
    const Tensor ids = at::randint(50, {4, 5}, at::kLong);
    EXPECT_TRUE(close(at::embedding(bag->weight, ids), at::embedding(table, ids)));
    EXPECT_TRUE(close(bag(ids), at::embedding(table, ids).mean(1)));
    const Tensor x = at::randn({3, 24});
    EXPECT_TRUE(
        close(at::linear(x, bag->weight.slice(0, 10, 30)), at::linear(x, table.slice(0, 10, 30))));
  }
}

TEST_F(LowRankFactors, RefuseWhatCannotHelpOrIsDamaged) {
  const Tensor x = at::randn({64, 16});
  EXPECT_THAT(error_of([&] { smash(nn::Linear(16, 16), config_of({"low_rank:rank=8"}, x)); }),
              HasSubstr("as much work"));
  EXPECT_THAT(error_of([] { SmashConfig().add(LowRank{.rank = 4, .share = 0.5}); }),
              HasSubstr("not both"));
  CompressedWeight weight{.shape = {4, 6}, .axes = {0, 1}, .bits = 0};
  EXPECT_THAT(error_of([&] { weight.validate(); }), HasSubstr("missing"));
  weight.low_rank_up = at::ones({4, 2}, at::kHalf);
  weight.low_rank_down = at::ones({3, 6}, at::kHalf);
  EXPECT_THAT(error_of([&] { weight.validate(); }), HasSubstr("[3, 6], not [2, 6]"));
}

}  // namespace
}  // namespace torchsmash::testing
