#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

using GptqTest = Seeded;
using DataFreeTest = Seeded;
using ScalingTest = Seeded;
using StaticActivationsTest = Seeded;

nn::Linear wide_layer() { return nn::Linear(nn::LinearOptions(128, 48).bias(false)); }

Tensor with_outlier_channels(int64_t count) {
  const Tensor x = at::randn({count, 128});
  x.slice(1, 5, 128, 32).mul_(40);
  return x;
}

Tensor heavy_tailed(at::IntArrayRef shape) {
  return at::randn(shape) * (0.6 * at::randn(shape)).exp();
}

/// The paper's equations 2 and 3 in double precision, with no Cholesky factor and no blocks.
Tensor textbook_gptq(const Tensor& weight, const Tensor& x, const Tensor& scales, bool act_order) {
  const Tensor hessian = x.to(at::kDouble).t().mm(x.to(at::kDouble));
  const Tensor inverse =
      (hessian + at::diag(0.01 * hessian.diag().mean() + 1e-5 * hessian.diag())).inverse();
  const Tensor order = act_order ? hessian.diag().argsort(0, true) : at::arange(x.size(1));
  Tensor values = weight.to(at::kDouble);
  for (int64_t i = 0; i < x.size(1); ++i) {
    const auto column = order[i].item<int64_t>();
    const Tensor own = values.select(1, column);
    const Tensor error = own - (own / scales).round().clamp(-8, 7) * scales;
    const Tensor shares = inverse[column] / inverse[column][column];
    values -= error.outer(shares);
    inverse.sub_(inverse.select(1, column).outer(shares));
  }
  return values;
}

TEST_F(GptqTest, FollowsThePapersUpdateRule) {
  const Tensor weight = at::randn({40, 150});
  const Tensor x = correlated(600, 150);
  for (const bool act_order : {false, true}) {
    const nn::Linear layer = linear_of(weight);
    smash(layer,
          config_on_all({}, x).add(Gptq{.group_size = Rtn::kWholeRow, .act_order = act_order}));
    const Tensor scales = stored(layer->weight).scales.to(at::kDouble).flatten();
    const Tensor errors = dense(layer->weight) - textbook_gptq(weight, x, scales, act_order);
    // One value that rounds the other way changes the rest of its row.
    EXPECT_GE(errors.abs().amax(1).lt(1e-5).sum().item<int>(), 38) << act_order;
  }
}

TEST_F(GptqTest, BeatsPlainRoundingInEveryFormat) {
  const Tensor x = correlated(1024, 128);
  for (const std::string format :
       {"bits=2", "bits=3,group_size=20,symmetric=false", "bits=5,group_size=row", "offset=true",
        "codebook=nf4", "codebook=iq4_nl", "format=q4_0", "format=q8_0"}) {
    const std::string options = ":activations=float," + format;
    EXPECT_LT(held_out_error(wide_layer, {"gptq" + options}, x),
              0.5 * held_out_error(wide_layer, {"rtn" + options}, x))
        << format;
    const WeightReport ours = preview(wide_layer(), config_of({"gptq" + options}, x))["weight"];
    const WeightReport plain = preview(wide_layer(), config_of({"rtn" + options}, x))["weight"];
    EXPECT_EQ(ours.format, plain.format);
    EXPECT_EQ(ours.bytes, plain.bytes);
  }
}

TEST_F(GptqTest, TakesEveryKindOfConvolution) {
  const Tensor images =
      correlated(int64_t{64} * 81, 16).view({64, 9, 9, 16}).movedim(-1, 1).contiguous();
  const auto gain = [](const auto& make, const Tensor& x) {
    return held_out_error(make, {"rtn:bits=3,clip=true"}, x) /
           held_out_error(make, {"gptq:bits=3"}, x);
  };
  const auto options = nn::Conv2dOptions(16, 12, 3);
  for (const nn::Conv2dOptions& own : {options, nn::Conv2dOptions(options).stride(2).padding(1),
                                       nn::Conv2dOptions(options).dilation({2, 1})}) {
    EXPECT_GT(gain([&] { return nn::Conv2d(own); }, images), 1.5);
  }
  EXPECT_GT(gain([&] { return nn::Conv2d(nn::Conv2dOptions(options).groups(2)); }, images), 1.1);
  EXPECT_GT(gain([] { return nn::Conv1d(16, 12, 5); }, images.flatten(2)), 1.5);
  const auto transposed = nn::ConvTranspose2dOptions(16, 12, 3).stride(2);
  EXPECT_GT(gain([&] { return nn::ConvTranspose2d(transposed); }, images), 1.5);
  const nn::ConvTranspose2d grouped(nn::ConvTranspose2dOptions(transposed).groups(2));
  const Model model(grouped, [&](const Tensor& x) { return grouped.ptr()->forward(x); });
  EXPECT_THAT(preview(model, config_of({"gptq"}, images)).warnings.at(0),
              HasSubstr("grouped transposed"));
}

TEST_F(GptqTest, FindsTheInputAxisOfASquareWeight) {
  struct Turned : nn::Module {
    Tensor weight = register_parameter("weight", at::randn({64, 64}) * at::logspace(-2, 0, 64));
    Tensor forward(const Tensor& x) const { return at::addmm(at::zeros({64}), x, weight); }
  };
  const auto make = [] { return std::make_shared<Turned>(); };
  const Tensor x = correlated(512, 64);
  EXPECT_LT(held_out_error(make, {"gptq"}, x), 0.5 * held_out_error(make, {"rtn"}, x));
}

TEST_F(GptqTest, CorrectsTheDriftOfEarlierLayers) {
  struct Pair : nn::Module {
    nn::Linear first = register_module("first", nn::Linear(32, 96));
    nn::Linear second = register_module("second", nn::Linear(96, 16));
    Tensor forward(const Tensor& x) { return second(first(x)); }
  };
  const auto error = [x = at::randn({2048, 32})](const std::string& drift) {
    return held_out_error([] { return std::make_shared<Pair>(); },
                          {"rtn:bits=2,include=first", "gptq:bits=8,include=second,drift=" + drift},
                          x);
  };
  EXPECT_LT(error("true"), 0.4 * error("false"));
}

TEST_F(GptqTest, PoorDataLeadsToDampingAndThenToPlainRounding) {
  const Tensor weight = at::randn({8, 64});
  const nn::Linear plain = linear_of(weight);
  smash(plain, SmashConfig().add("rtn"));
  const auto remark = [&](const Tensor& x, bool is_plain) {
    const nn::Linear layer = linear_of(weight);
    std::string text = smash(layer, config_of({"gptq:damping=0"}, x)).report()["weight"].remark;
    EXPECT_LT(relative_error(dense(layer->weight), weight), 1) << text;
    EXPECT_EQ(dense(layer->weight).equal(dense(plain->weight)), is_plain) << text;
    return text;
  };
  Tensor x = at::randn({256, 64});
  EXPECT_EQ(remark(x, false), "");
  EXPECT_THAT(remark(x.slice(0, 0, 20), false), HasSubstr("20 inputs for 64 columns, so the damp"));
  EXPECT_THAT(remark(x[0].repeat({256, 1}), false), HasSubstr("degenerate, so the damping"));
  EXPECT_THAT(remark(x * 0, true), HasSubstr("all zero, so it got plain rounding"));
  EXPECT_THAT(remark(x * 1e30, true), HasSubstr("overflow, so it got plain rounding"));
  EXPECT_THAT(remark(x * NAN, true), HasSubstr("no usable input"));
  x.select(1, 1).copy_(x.select(1, 0));
  x.select(1, 2).mul_(1e6);
  EXPECT_THAT(remark(x.slice(0, 0, 2), true),
              HasSubstr("2 inputs for 64 columns, so it got plain"));
  EXPECT_THAT(remark(x, false), HasSubstr("differ hugely in size, so the damping"));
  x[3][3] = INFINITY;
  EXPECT_THAT(remark(x, false), HasSubstr("NaN or infinity were left out"));
  EXPECT_THAT(error_of([&] { smash(linear_of(weight), config_of({"gptq"}, x).set_strict(true)); }),
              HasSubstr("strict does not allow"));
  EXPECT_THAT(error_of([&] { smash(linear_of(weight), SmashConfig().add("gptq")); }),
              HasSubstr("gptq needs calibration data"));
}

TEST_F(GptqTest, IsTheDefaultWithData) {
  Net net;
  const WeightReport report =
      smash(net, config_of({}, correlated(256, 40))).report()["first.weight"];
  EXPECT_EQ(report.algorithm, "hadamard+gptq");
}

Tensor rounded(const Tensor& weight, const std::string& algorithm) {
  const nn::Linear layer = linear_of(weight);
  smash(layer, SmashConfig().add(algorithm));
  return dense(layer->weight);
}

TEST_F(DataFreeTest, ClippingLowersTheErrorOfEveryGrid) {
  const Tensor weight = heavy_tailed({32, 200});
  for (const std::string format : {"bits=2", "bits=3,symmetric=false", "bits=3,offset=true",
                                   "group_size=row", "codebook=nf4", "format=q4_0"}) {
    EXPECT_LT(relative_error(rounded(weight, "rtn:clip=true," + format), weight),
              0.98 * relative_error(rounded(weight, "rtn:" + format), weight))
        << format;
  }
}

TEST_F(DataFreeTest, HqqMatchesThePublishedIteration) {
  const Tensor weight = 0.05 * heavy_tailed({256, 64});
  const Tensor w = weight.to(at::kDouble);
  const Tensor scale = 7 / (w.amax(1, true) - w.amin(1, true));
  Tensor zero = -w.amin(1, true) * scale;
  double least = INFINITY;
  for (int round = 0; round < 20; ++round) {
    const Tensor codes = (w * scale + zero).round().clamp(0, 7);
    const Tensor error = w - (codes - zero) / scale;
    least = std::min(least, error.abs().mean().item<double>());
    const double beta = 10 * std::pow(1.01, round);
    const Tensor outliers = error.sign() * (error.abs() - error.abs().pow(-0.3) / beta).relu();
    zero = (codes - (w - outliers) * scale).mean(1, true);
  }
  const auto error_by = [&](const std::string& algorithm) {
    return (rounded(weight, algorithm) - weight).abs().mean().item<double>();
  };
  EXPECT_NEAR(error_by("hqq:bits=3"), least, 0.01 * least);
  EXPECT_LT(error_by("hqq:bits=3"), 0.98 * error_by("rtn:bits=3,group_size=64,offset=true"));
}

TEST_F(DataFreeTest, ARotationSpreadsOutliersAheadOfAnyQuantizer) {
  const auto make = [] { return linear_of(with_outlier_channels(48)); };
  const Tensor x = at::randn({1024, 128});
  for (const std::string quantizer : {"rtn", "hqq", "gptq", "awq"}) {
    const std::string algorithm = quantizer + ":bits=5,group_size=row";
    EXPECT_LT(held_out_error(make, {"hadamard", algorithm}, x),
              0.6 * held_out_error(make, {algorithm}, x))
        << quantizer;
  }
  EXPECT_THAT(preview(nn::Linear(63, 8), SmashConfig().add("hadamard"))["weight"].remark,
              HasSubstr("not rotated"));
  EXPECT_THAT(error_of([] { SmashConfig().add(Hadamard{.block = 48}); }),
              HasSubstr("power of two"));
}

TEST_F(ScalingTest, AwqProtectsTheWeightsOfLargeInputs) {
  const Tensor x = with_outlier_channels(1024);
  EXPECT_LT(held_out_error(wide_layer, {"awq:bits=3"}, x),
            0.5 * held_out_error(wide_layer, {"rtn:bits=3,clip=true"}, x));
  EXPECT_EQ(preview(wide_layer(), config_of({"gptq", "awq"}, x))["weight"].algorithm, "awq+gptq");
  EXPECT_THAT(error_of([&] { preview(wide_layer(), config_of({"gptq", "awq:bits=3"}, x)); }),
              HasSubstr("give bits to gptq"));
}

TEST_F(ScalingTest, SmoothQuantHasThePapersFactors) {
  const Tensor x = with_outlier_channels(1024);
  const Tensor weight = at::randn({48, 128});
  const nn::Linear layer = linear_of(weight);
  smash(layer, config_on_all({}, x).add(SmoothQuant{.alpha = 0.75}));
  const Tensor expected = weight.abs().amax(0).pow(0.25) / x.abs().amax(0).pow(0.75);
  const Tensor ratios = stored(layer->weight).input_scales / expected;
  EXPECT_TRUE(close(ratios, ratios.mean().expand({128}), 1e-3));
  EXPECT_LT(held_out_error(wide_layer, {"smoothquant", "static_activations"}, x),
            0.6 * held_out_error(wide_layer, {"static_activations"}, x));
}

TEST_F(ScalingTest, AChannelThatTheDataLeavesAtZeroKeepsItsWeights) {
  const Tensor x = at::randn({1024, 128});
  x.slice(0, 0, 512).select(1, 7).zero_();
  for (const std::string algorithm : {"awq:bits=8", "smoothquant"}) {
    EXPECT_LT(held_out_error(wide_layer, {algorithm}, x),
              1.3 * held_out_error(wide_layer, {"rtn:bits=8"}, x));
  }
}

TEST_F(ScalingTest, FewOrEqualInputsAreNotReliedOn) {
  for (const std::string algorithm : {"awq", "smoothquant", "static_activations", "wanda"}) {
    const auto remark = [&](const Tensor& x) {
      return preview(wide_layer(), config_of({algorithm}, x))["weight"].remark;
    };
    EXPECT_THAT(remark(at::randn({4, 128})), HasSubstr("fewer than 16 inputs, so"));
    EXPECT_THAT(remark(at::randn({1, 128}).repeat({512, 1})), HasSubstr("all alike, so"));
  }
}

TEST_F(StaticActivationsTest, RoundsInputsAsPyTorchsFakeQuantizationDoes) {
  const Tensor x = at::randn({64, 100}) + 1;
  for (int bits = 2; bits <= 8; ++bits) {
    nn::Linear layer = linear_of(at::randn({12, 100}));
    smash(layer,
          config_of({}, x).add(StaticActivations{
              .bits = bits, .method = StaticActivations::Method::kMax, .bias_correction = false}));
    const int highest = (1 << bits) - 1;
    const auto step = (x.max() - x.min()).item<double>() / highest;
    const Tensor levels = at::fake_quantize_per_tensor_affine(
        1.5 * x, step, std::lrint(-x.min().item<double>() / step), 0, highest);
    EXPECT_TRUE(close(layer(1.5 * x), at::linear(levels, dense(layer->weight)), 1e-4)) << bits;
  }
}

TEST_F(StaticActivationsTest, ClippedRangesSuitHeavyTails) {
  const auto error = [x = heavy_tailed({1024, 128})](const std::string& method) {
    return held_out_error(wide_layer, {"static_activations:bits=4," + method}, x);
  };
  EXPECT_LT(error("percentile=99.9"), 0.7 * error("method=max"));
  EXPECT_LT(error("method=mse"), error("percentile=99.9"));
}

TEST_F(StaticActivationsTest, BiasCorrectionKeepsEachOutputsMean) {
  const Tensor x = at::randn({256, 40}) + 2;
  for (const bool corrects : {false, true}) {
    nn::Linear layer(40, 12);
    const Tensor mean = layer(x).mean(0);
    smash(layer, config_on_all({"rtn:bits=3"}, x)
                     .add(StaticActivations{.bits = 4, .bias_correction = corrects}));
    EXPECT_EQ(static_cast<bool>(close(layer(x).mean(0), mean, 1e-4)), corrects);
  }
}

TEST_F(StaticActivationsTest, TakesADepthwiseLayerOnlyIfItIsIncluded) {
  for (const bool includes : {false, true}) {
    nn::Sequential net(nn::Conv2d(nn::Conv2dOptions(32, 32, 3).groups(32)), nn::Conv2d(32, 32, 1));
    SmashConfig config =
        SmashConfig().add(includes ? "static_activations:include=*" : "static_activations");
    smash(net, config.add_data(DataModule::from_tensors(at::randn({8, 32, 8, 8}))));
    EXPECT_EQ(stored(net->parameters()[0]).input_range.bits, includes ? 8 : 0);
    EXPECT_EQ(stored(net->parameters()[2]).input_range.bits, 8);
  }
}

/// The first three layers read one image.
struct Branches : nn::Module {
  Branches() {
    for (size_t i = 0; i < layers.size(); ++i)
      layers[i] = register_module(std::to_string(i), nn::Conv2d(32, 32, 1));
  }

  Tensor forward(const Tensor& x) {
    const Tensor y = x.clone();
    const Tensor sum = layers[0](y) + layers[1](y) + layers[2](y);
    return sum + layers[3](y.mul_(0.9));
  }

  std::array<nn::Conv2d, 4> layers = {nullptr, nullptr, nullptr, nullptr};
};

TEST_F(StaticActivationsTest, TheReadersOfOneImageShareARangeUnlessThatHarmsThem) {
  Branches net;
  const Tensor x = at::randn({8, 32, 8, 8});
  x.select(1, 0).mul_(30);  // Only the third layer needs this channel, so the first one clips it.
  for (const size_t i : {0, 1, 3}) net.layers[i]->weight.data().select(1, 0).zero_();
  net.layers[1]->weight.data().copy_(net.layers[0]->weight * (1 + 0.1 * at::randn({32, 32, 1, 1})));
  const Tensor exact = net.layers[2](x);
  smash(net, SmashConfig()
                 .add("smoothquant:group_size=row")
                 .add("static_activations")
                 .add_data(DataModule::from_tensors(x)));
  const auto transform = [&](size_t i) {
    return InputTransform::of(stored(net.layers[i]->weight));
  };
  EXPECT_TRUE(transform(1) == transform(0));
  EXPECT_FALSE(transform(2) == transform(0));
  EXPECT_FALSE(transform(3) == transform(0));
  EXPECT_TRUE(close(net.layers[2](x), exact, 0.05));
}

TEST_F(StaticActivationsTest, ReadsCollectedMaxima) {
  const TemporaryFolder folder;
  Net net;
  const Tensor x = at::randn({64, 40});
  collect(net, DataModule::from_tensors(x)).save(folder / "max.json");
  smash(net, SmashConfig().add(StaticActivations{.maxima = folder / "max.json"}));
  EXPECT_EQ(stored(net.first->weight).input_range,
            (InputRange{8, x.abs().max().item<float>() / 127, 128}));
  Net smoothed;
  const SmashedModel result =
      smash(smoothed,
            config_of({"smoothquant"}, x).add(StaticActivations{.maxima = folder / "max.json"}));
  EXPECT_THAT(result.report().weights[0].remark, ::testing::HasSubstr("--per-channel"));
}

}  // namespace
}  // namespace torchsmash::testing
