#include <ATen/CPUGeneratorImpl.h>

#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using Smash = Seeded;

std::vector<std::string> compressed_names(const SmashReport& report) {
  std::vector<std::string> names;
  for (const WeightReport& weight : report.weights) {
    if (!weight.algorithm.empty()) names.push_back(weight.name);
  }
  return names;
}

bool is_untouched(const nn::Module& module) {
  return std::ranges::all_of(module.parameters(), [](const Tensor& parameter) {
    return payload_of(parameter) == nullptr && parameter.requires_grad();
  });
}

TEST_F(Smash, TheUsersOwnForwardRunsThePackedWeights) {
  const auto net = std::make_shared<Net>();
  const Tensor x = at::randn({4, 40});
  const Tensor before = net->forward(x);
  const SmashedModel smashed = smash(net, SmashConfig().add("rtn:bits=2,activations=float"));
  const Tensor after = net->forward(x);
  const SmashReport report = smashed.report();
  for (const char* name : {"first.weight", "rest.0.weight", "rest.2.weight"}) {
    EXPECT_EQ(report[name].role, Role::kLinear);
    EXPECT_EQ(report[name].fused_calls, 1);
    EXPECT_THAT(report[name].kernel, HasSubstr("/f32_w2"));
  }
  EXPECT_EQ(report["first.bias"].skipped, "not a matrix");
  EXPECT_EQ(report["norm.running_mean"].skipped, "a buffer");
  EXPECT_EQ(report.dense_fallbacks(), 0);
  EXPECT_LT(report.resident_bytes(), report.original_bytes() / 2);
  unpack(*net);
  EXPECT_TRUE(close(after, net->forward(x)));
  EXPECT_FALSE(close(after, before, 0.01));
}

TEST_F(Smash, TheDefaultIsEightBitsInAnyFloatType) {
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
    nn::Sequential net(nn::Linear(64, 64), nn::Linear(64, 64));
    net->to(type);
    const Tensor x = at::randn({4, 64}).to(type);
    const Tensor before = net->forward(x);
    const WeightReport report = smash(net).report()["1.weight"];
    EXPECT_EQ(report.format, "q8_0");
    EXPECT_THAT(report.kernel, HasSubstr("/int8_w8"));
    EXPECT_EQ(report.original_bytes, 64 * 64 * x.element_size());
    EXPECT_TRUE(close(net->forward(x), before, 0.03));
  }
}

TEST_F(Smash, AHugeBFloat16WeightBesideAFloatNormKeepsItsValueAndTheTypes) {
  struct Mixed : nn::Module {
    nn::Linear layer = register_module("layer", nn::Linear(64, 64));
    nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({64})));
    Tensor forward(const Tensor& x) { return norm(layer(x).to(at::kFloat)); }
  } net;
  const at::NoGradGuard no_grad;
  net.layer->to(at::kBFloat16);
  net.layer->weight[3][5] = 1e5;
  const Tensor x = at::randn({4, 64}).to(at::kBFloat16);
  const Tensor hidden = net.layer(x);
  const Tensor output = net.forward(x);
  const SmashReport report = smash(net, SmashConfig().set_strict(true)).report();
  EXPECT_NEAR(dense(net.layer->weight)[3][5].item<double>(), 1e5, 1e3);
  EXPECT_TRUE(close(net.layer(x), hidden, 0.03));
  EXPECT_TRUE(close(net.forward(x), output, 0.03));
  EXPECT_EQ(report["norm.weight"].format, "f32");
  EXPECT_EQ(report.original_bytes(), 2 * (64 * 64 + 64) + 4 * 2 * 64);
  EXPECT_THAT(c10::str(report), HasSubstr("(1.77x smaller"));
}

TEST_F(Smash, CompressesEveryMatrixOfAttentionAndRecurrentLayers) {
  struct Encoder : nn::Module {
    nn::LSTM lstm = register_module("lstm", nn::LSTM(8, 8));
    nn::MultiheadAttention attention = register_module("attention", nn::MultiheadAttention(16, 2));
    nn::TransformerEncoderLayer layer = register_module(
        "layer",
        nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(16, 2).dim_feedforward(32)));
    Tensor forward(const Tensor& x) {
      const Tensor y = at::cat({x, std::get<0>(lstm(x))}, -1);
      return layer(std::get<0>(attention(y, y, y)));
    }
  } net;
  const at::NoGradGuard no_grad;
  net.eval();
  const Tensor x = at::randn({5, 2, 8});
  const Tensor before = net.forward(x);
  const SmashedModel smashed = smash(net);
  EXPECT_TRUE(close(net.forward(x), before, 0.03));
  EXPECT_THAT(
      compressed_names(smashed.report()),
      ::testing::UnorderedElementsAre(
          "lstm.weight_ih_l0", "lstm.weight_hh_l0", "attention.in_proj_weight",
          "attention.out_proj.weight", "layer.self_attn.in_proj_weight",
          "layer.self_attn.out_proj.weight", "layer.linear1.weight", "layer.linear2.weight"));
  EXPECT_EQ(smashed.report().dense_fallbacks(), 0);
}

TEST_F(Smash, FindsRolesByModuleType) {
  struct Zoo : nn::Module {
    nn::Conv2d conv = register_module("conv", nn::Conv2d(3, 8, 3));
    nn::Conv2d grouped =
        register_module("grouped", nn::Conv2d(nn::Conv2dOptions(8, 8, 3).groups(4)));
    nn::Conv2d depthwise =
        register_module("depthwise", nn::Conv2d(nn::Conv2dOptions(8, 8, 3).groups(8)));
    nn::ConvTranspose2d up = register_module("up", nn::ConvTranspose2d(8, 5, 2));
    nn::Embedding table = register_module("table", nn::Embedding(9, 16));
    nn::Embedding capped =
        register_module("capped", nn::Embedding(nn::EmbeddingOptions(9, 16).max_norm(1)));
    nn::MultiheadAttention attention = register_module("attention", nn::MultiheadAttention(16, 2));
    nn::LSTM lstm = register_module("lstm", nn::LSTM(8, 8));
    nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({4, 4})));
    Tensor forward(const Tensor& x) { return up(depthwise(grouped(conv(x)))); }
  } zoo;
  const at::NoGradGuard no_grad;
  const Tensor image = at::randn({1, 3, 9, 9});
  const Tensor before = zoo.forward(image);
  const SmashedModel smashed = smash(zoo);
  EXPECT_TRUE(close(zoo.forward(image), before, 0.03));
  const SmashReport report = smashed.report();
  EXPECT_EQ(report["conv.weight"].role, Role::kConvolution);
  EXPECT_EQ(report["conv.weight"].fused_calls, 1);
  EXPECT_EQ(report["depthwise.weight"].fused_calls, 1);
  EXPECT_NE(report["depthwise.weight"].kernel, "dense");
  for (const char* name : {"grouped.weight", "up.weight"}) {
    EXPECT_EQ(report[name].kernel, "dense");
    EXPECT_EQ(report[name].dense_fallbacks, 1);
  }
  EXPECT_EQ(source_of(zoo.up->weight)->packed->rows(), 5);
  EXPECT_EQ(report["table.weight"].role, Role::kEmbedding);
  EXPECT_EQ(report["attention.in_proj_weight"].role, Role::kAttention);
  EXPECT_EQ(report["lstm.weight_hh_l0"].role, Role::kRecurrent);
  EXPECT_THAT(report["capped.weight"].skipped, HasSubstr("max_norm"));
  EXPECT_THAT(report["norm.weight"].skipped, HasSubstr("norm"));
}

/// A square weight used as [in, out], whose columns differ widely in size.
struct OwnLayer : nn::Module {
  Tensor w = register_parameter("w", at::randn({32, 32}) * at::logspace(-3, 0, 32));
  Tensor offset = register_parameter("offset", at::zeros({1, 32}));
  Tensor forward(const Tensor& x) const { return x.matmul(w) + offset; }
};

TEST_F(Smash, FindsTheInputAxisFromData) {
  const auto layer = std::make_shared<OwnLayer>();
  const Tensor x = at::randn({8, 32});
  const Tensor before = layer->forward(x);
  const SmashedModel smashed =
      smash(layer, SmashConfig().add("rtn").add_data(DataModule::from_tensors(x)));
  EXPECT_TRUE(close(layer->forward(x).select(1, 0), before.select(1, 0), 0.2));
  EXPECT_EQ(smashed.report()["w"].fused_calls, 1);
  EXPECT_THAT(smashed.report()["offset"].skipped, HasSubstr("aten::add"));
}

TEST_F(Smash, SaysSoWhenItGuessesTheAxis) {
  const auto layer = std::make_shared<OwnLayer>();
  EXPECT_THAT(preview(layer)["w"].remark, HasSubstr("no data"));
  EXPECT_THAT(error_of([&] { smash(layer, SmashConfig().set_strict(true)); }),
              HasSubstr("no data"));
  EXPECT_TRUE(is_untouched(*layer));
}

TEST_F(Smash, TakesSeveralInputsAProcessorAndACallable) {
  struct Splitter : Processor {
    std::vector<Tensor> process(const std::vector<Tensor>& raw) const override {
      return raw[0].chunk(2, 1);
    }
    Attachments attachments() const override { return {{"splitter.txt", "in two"}}; }
  };
  const auto layer = std::make_shared<OwnLayer>();
  SmashConfig config;
  config.add("rtn")
      .add_data(DataModule::from_tensors(at::randn({4, 64})))
      .add_processor(std::make_shared<Splitter>());
  EXPECT_THAT(error_of([&] { smash(layer, config); }),
              HasSubstr("cannot be called with 2 tensors"));
  const Model model(
      layer, [&](const Tensor& a, const Tensor& b) { return std::tuple(layer->forward(a), b); });
  const SmashedModel smashed = smash(model, config);
  EXPECT_EQ(smashed.report()["w"].remark, "");
  EXPECT_EQ(smashed.attachments().at("splitter.txt"), "in two");
  const Batch batch = config.data().batch(0);
  EXPECT_TRUE(smashed.forward(batch.inputs.at(0), batch.inputs.at(1)).isTuple());
}

TEST_F(Smash, LeavesModesBuffersAndTheGeneratorAlone) {
  const auto net = std::make_shared<Net>();
  net->train();
  net->first->eval();
  const DataModule data = DataModule::from_tensors(at::randn({8, 40}));
  const Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  smash(Model(net, [&](const Tensor& x) { return net->forward(x + at::rand_like(x)); }),
        SmashConfig().add_data(data));
  EXPECT_TRUE(net->is_training() && net->norm->is_training() && !net->first->is_training());
  EXPECT_EQ(net->norm->num_batches_tracked.item<int64_t>(), 0);
  EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(state));
}

TEST_F(Smash, LeavesNoObserverOnACopyAndRestoresWhatForwardChanges) {
  struct Stateful : nn::Module {
    nn::Linear layer = register_module("layer", nn::Linear(8, 4));
    Tensor calls = register_buffer("calls", at::zeros({1}));
    Tensor cached;
    Tensor forward(const Tensor& x) {
      calls += 1;
      if (!cached.defined()) cached = layer->weight.to(at::kDouble);
      return at::linear(x.div_(255), cached);
    }
  } net;
  const Tensor x = at::ones({2, 8}, at::kDouble);
  preview(net, SmashConfig().add_data(DataModule::from_tensors(x)));
  EXPECT_EQ(net.calls.item<float>(), 0);
  EXPECT_TRUE(x.eq(1).all().item<bool>());
  EXPECT_TRUE(
      close(net.forward(x.clone()), at::linear(x / 255, net.layer->weight.to(at::kDouble))));
}

TEST_F(Smash, SaysSoWhenForwardReadsAnEarlierView) {
  nn::Linear layer(8, 4);
  const Tensor view = layer->weight.t();
  const Model model(layer, [&](const Tensor& x) { return x.mm(view); });
  EXPECT_THAT(preview(model)["weight"].remark, HasSubstr("still holds its float values"));
  SmashConfig config;
  config.add_data(DataModule::from_tensors(at::ones({1, 8}))).set_strict(true);
  EXPECT_THAT(error_of([&] { smash(model, config); }), HasSubstr("never reached it"));
}

TEST_F(Smash, KeepsAnOutputLayerFinerUnlessItIsAskedFor) {
  nn::Module net;
  net.register_module("lm_head", nn::Linear(64, 64));
  const auto head = [&](const char* algorithm) {
    return preview(net, SmashConfig().add(algorithm).set_strict(true))["lm_head.weight"];
  };
  EXPECT_EQ(head("rtn:bits=3").format, "q8_0");
  EXPECT_THAT(head("rtn:bits=3").kernel, HasSubstr("f32_w8"));
  EXPECT_THAT(head("rtn:bits=3").remark, HasSubstr("output layer"));
  EXPECT_EQ(head("rtn:bits=3,include=*").format, "int3-g32");
  EXPECT_EQ(head("rtn:format=q4_0").format, "q4_0");
}

TEST_F(Smash, ChoosesWeightsByGlob) {
  const auto net = std::make_shared<Net>();
  const auto chosen = [&](const TargetModules& targets) {
    return compressed_names(preview(net, SmashConfig().add(Rtn{.target_modules = targets})));
  };
  using ::testing::ElementsAre;
  EXPECT_THAT(chosen({.include = {"rest.?"}}), ElementsAre("rest.0.weight", "rest.2.weight"));
  EXPECT_THAT(chosen({.include = {"*.[12]", "first.weight"}}),
              ElementsAre("first.weight", "rest.2.weight"));
  EXPECT_THAT(chosen({.exclude = {"r*[!2]t", "*2"}}), ElementsAre("first.weight"));
  EXPECT_THAT(error_of([&] { chosen({.include = {"rest"}}); }),
              HasSubstr("did you mean \"rest.*\""));
  EXPECT_THAT(error_of([&] { chosen({.exclude = {"frist"}}); }),
              HasSubstr("did you mean \"first\""));
  EXPECT_THAT(error_of([&] { chosen({.include = {"norm"}}); }), HasSubstr("nothing to compress"));
}

TEST_F(Smash, AlgorithmsShareAModelButNotAWeight) {
  const auto net = std::make_shared<Net>();
  EXPECT_THAT(error_of([&] { smash(net, SmashConfig().add("half").add("rtn:include=first")); }),
              HasSubstr("half and rtn would both compress 'first.weight'"));
  SmashConfig config;
  config.add("half:exclude=first")
      .add("rtn:include=first")
      .set_target_modules({.exclude = {"rest.2"}});
  const SmashReport report = smash(net, config).report();
  EXPECT_EQ(report["first.weight"].format, "q4_0");
  EXPECT_EQ(report["rest.0.weight"].format, "f16");
  EXPECT_EQ(report["rest.2.weight"].skipped, "not in target_modules");
  EXPECT_EQ(smash(net).report()["first.weight"].skipped, "packed already");
  EXPECT_THAT(error_of([&] { smash(net); }), HasSubstr("nothing to compress"));
}

TEST_F(Smash, PrunedWeightsStayZero) {
  const auto net = std::make_shared<Net>();
  const Tensor keep = at::rand({64, 40}) > 0.5;
  mask(net->first->weight, keep);
  smash(net, SmashConfig().add("rtn:codebook=iq4_nl"));
  EXPECT_TRUE(net->first->weight.masked_select(~keep).eq(0).all().item<bool>());
}

TEST_F(Smash, AFailureLeavesTheModelAsItWas) {
  const auto net = std::make_shared<Net>();
  const auto cancel = [](const Progress& progress) {
    if (progress.done == progress.total) throw std::range_error("cancelled");
  };
  EXPECT_THROW(smash(net, {}, cancel), std::range_error);
  EXPECT_THAT(error_of([&] {
                smash(net, SmashConfig().add_data(DataModule::from_tensors(at::ones({2, 7}))));
              }),
              HasSubstr("fails on inputs of shape [2, 7]"));
  const Tensor last = net->named_parameters()["rest.2.weight"].detach();
  last[3][5] = -INFINITY;
  EXPECT_THAT(error_of([&] { smash(net); }), HasSubstr("'rest.2.weight' holds infinity"));
  last[3][5] = NAN;
  EXPECT_THAT(error_of([&] { smash(net); }), HasSubstr("'rest.2.weight' holds NaN"));
  EXPECT_TRUE(is_untouched(*net));
}

}  // namespace
}  // namespace torchsmash::testing
