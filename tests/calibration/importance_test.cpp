#include "torchsmash/calibration/importance.h"

#include "tests/support/calibrated.h"
#include "torchsmash/calibration/layer_inputs.h"
#include "torchsmash/evaluation/output_divergence.h"
#include "torchsmash/passes/mixed_precision/predicted_losses.h"

namespace torchsmash::testing {
namespace {

using LossAware = Seeded;

/// Only the samples whose first input is positive reach the output at full strength. Their
/// channels are correlated, which the other samples, being louder, hide.
struct Gated : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor gate = at::where(x.slice(1, 0, 1).gt(0), 1.0, 0.01);
    const Tensor y = gate * (is_convolution ? convolution(x.unsqueeze(2)).squeeze(2) : linear(x));
    return has_gradient ? y : y.detach();
  }

  static Tensor inputs() {
    const Tensor x = at::cat({correlated(2000, 64), 4 * at::randn({2000, 64})});
    x.select(1, 0).copy_(at::arange(4000).lt(2000) * 2.0 - 1);
    return x.index_select(0, at::randperm(4000));
  }

  bool is_convolution = false;
  bool has_gradient = true;
  nn::Linear linear = register_module("linear", nn::Linear(64, 64));
  nn::Conv1d convolution = register_module("convolution", nn::Conv1d(64, 64, 1));
};

TEST_F(LossAware, TheSamplesThatMatterGetThePrecision) {
  const Tensor x = Gated::inputs();
  for (const bool is_convolution : {false, true}) {
    const auto make = [&] {
      auto net = std::make_shared<Gated>();
      net->is_convolution = is_convolution;
      return net;
    };
    const std::string targets = is_convolution ? ",include=convolution" : ",include=linear";
    for (const std::string algorithm : {"gptq:bits=3", "sparsegpt:drift=true"}) {
      EXPECT_LT(held_out_error(make, {algorithm + targets + ",loss_aware=true,damping=0.01"}, x),
                0.9 * held_out_error(make, {algorithm + targets}, x))
          << algorithm << targets;
    }
  }
}

TEST_F(LossAware, RowsWeighWhatTheNextLayerMakesOfThem) {
  const nn::Sequential net(nn::Linear(256, 256), nn::Linear(256, 300));
  const Tensor next = net->parameters()[2].detach().mul_(at::logspace(-1, 1, 256));
  const Model model(net);
  const DataModule data = DataModule::from_tensors(at::randn({2048, 256}), {}, 512);
  const std::vector<Layer> layers = find_layers(model, data);
  const Importance found = find_importance(model, InferenceScope(model), layers,
                                           {true, false, false, false}, data, {}, {});
  const Tensor ratios = found.layers[0].rows / next.square().sum(0);
  EXPECT_LT((ratios / ratios.mean() - 1).abs().max().item<double>(), 0.3);
  EXPECT_NEAR(at::cat(c10::fmap(found.layers[0].calls, [](const auto& one) { return one.at(0); }))
                  .mean()
                  .item<double>(),
              1, 1e-4);
  for (const Tensor& parameter : net->parameters()) EXPECT_FALSE(parameter.grad().defined());
}

TEST_F(LossAware, LayersThatReadOneTensorShareTheirWeights) {
  nn::Sequential net(nn::Linear(32, 32), nn::Linear(32, 32), nn::Linear(32, 32));
  const Model model(net, [&](const std::vector<Tensor>& x) {
    const auto layer = [&](size_t i, const Tensor& y) {
      return net[i]->as<nn::Linear>()->forward(y);
    };
    const Tensor gate = layer(0, x[0]);
    return layer(2, gate * layer(1, x[0]));
  });
  const DataModule data = DataModule::from_tensors(at::randn({128, 32}), {}, 64);
  const std::vector<Layer> layers = find_layers(model, data);
  const Importance found = find_importance(model, InferenceScope(model), layers,
                                           {true, false, true, false, true, false}, data, {}, {});
  const auto weights = [&](size_t i) { return found.layers[i].of_call(1, 0); };
  EXPECT_GT(weights(0).std().item<double>(), 0.1);
  EXPECT_TRUE(weights(0).is_same(weights(2)));
  EXPECT_FALSE(weights(0).allclose(weights(4)));
}

TEST_F(LossAware, TheWeightsCountInTheDrift) {
  const Tensor x = at::randn({300, 24});
  const Tensor changes = 0.1 * x.roll(1, 1);
  const Tensor weights = at::rand({300, 1});
  const LayerInputs inputs({{.input = x, .reference = x + changes, .weights = weights}}, {}, {});
  const Tensor drift = at::einsum("ni,nj,nk->kij", {changes, x, weights}) / 300;
  const Tensor rows = at::randn({1, 5, 24});
  EXPECT_TRUE(inputs.drift().allclose(drift, 1e-4, 1e-6));
  EXPECT_TRUE(inputs.drift_of(rows).allclose(rows.bmm(drift), 1e-4, 1e-6));
}

TEST_F(LossAware, WithoutAGradientItGoesOnAndSaysSo) {
  const auto net = std::make_shared<Gated>();
  net->has_gradient = false;
  const SmashReport report =
      smash(net, config_of({"gptq:loss_aware=true,include=linear"}, Gated::inputs())).report();
  EXPECT_THAT(other_warnings(report), ::testing::ElementsAre(HasSubstr("is not loss-aware")));
  EXPECT_EQ(report["linear.weight"].algorithm, "gptq");
}

TEST_F(LossAware, AFailedBackwardPassKeepsNoWeightAlive) {
  nn::ModuleList net(nn::Conv2d(32, 32, 1), nn::Conv2d(32, 32, 1), nn::Conv2d(32, 32, 1));
  const auto layer = [&](size_t i, const Tensor& x) {
    return net->at<nn::Conv2dImpl>(i).forward(x);
  };
  const Model model(net, [&](const Tensor& x) {
    const Tensor pending = layer(1, layer(0, x));
    return pending + layer(2, x).relu().add_(x);  // This overwrites what the gradient needs.
  });
  SmashConfig config = config_of({"gptq:loss_aware=true"}, at::randn({32, 32, 8, 8}));
  const SmashReport report = smash(model, config.set_strict(true)).report();
  EXPECT_THAT(report.warnings,
              Contains(AllOf(HasSubstr("not loss-aware"), ::testing::Not(HasSubstr("Hint")))));
  EXPECT_EQ(report["1.weight"].remark, "");
}

TEST_F(LossAware, ZeroGradientsCountAsNone) {
  const nn::Linear layer(32, 32);
  const Model model(layer, [&](const Tensor& x) { return at::linear(x, layer->weight).sign(); });
  const SmashReport report =
      smash(model, config_of({"gptq:loss_aware=true"}, at::randn({128, 32}))).report();
  EXPECT_THAT(report.warnings, ::testing::Contains(HasSubstr("is not loss-aware")));
}

TEST_F(LossAware, ABufferThatTheModelWritesKeepsNoGraph) {
  nn::Sequential net(nn::Linear(32, 32), nn::Linear(32, 32));
  const Tensor cache = net[0]->register_buffer("cache", at::zeros({8, 32}));
  const Model model(net, [&](const std::vector<Tensor>& x) {
    const Tensor kept =
        cache.slice(0, 0, x[0].size(0)).copy_(net[0]->as<nn::Linear>()->forward(x[0]));
    return net[1]->as<nn::Linear>()->forward(kept);
  });
  const DataModule data = DataModule::from_tensors(at::randn({128, 32}), {}, 8);
  const SmashReport report =
      smash(model, SmashConfig().add("gptq:loss_aware=true").add_data(data)).report();
  EXPECT_THAT(other_warnings(report), ::testing::ElementsAre(HasSubstr("keeps state")));
  EXPECT_FALSE(cache.requires_grad());
  EXPECT_TRUE(net->named_parameters()["0.bias"].requires_grad());
}

TEST_F(LossAware, ItWorksUnderInferenceMode) {
  const auto net = std::make_shared<Gated>();
  const c10::InferenceMode inference;
  const SmashConfig config = config_of({"gptq:loss_aware=true,include=linear"}, Gated::inputs());
  EXPECT_THAT(other_warnings(smash(net, config).report()), ::testing::IsEmpty());
}

TEST_F(LossAware, GradientsPredictEachLayersDivergence) {
  const nn::Sequential net(nn::Conv1d(16, 64, 3), nn::Tanh(), nn::Flatten(), nn::Linear(256, 256),
                           nn::GELU(), nn::Linear(256, 64));
  const Model model(net);
  std::vector<Batch> batches(16);
  for (Batch& batch : batches) batch.inputs = {at::randn({32, 16, 6})};
  const std::vector<Layer> layers = find_layers(model, DataModule(batches));
  Replacements trial(layers);
  for (const size_t i : {0, 2, 4}) {
    CompressedWeight weight =
        quantize_to_nearest(layers[i].tensor().detach(), layers[i].axes(), {});
    weight.activations = Activations::kFloat;
    trial.packed[i] = std::make_shared<PackedWeight>(weight);
  }
  for (const std::optional<int64_t> class_axis : {std::optional<int64_t>(1), {}}) {
    const auto predicted = predict_losses(model, trial, batches, class_axis);
    const OutputDivergence divergence(model, batches, class_axis);
    for (const size_t i : {0, 2, 4}) {
      const ScopedWeights alone(trial, i);
      EXPECT_NEAR(predicted[i].value_or(0) / divergence.loss(), 1, 0.3) << layers[i].name();
    }
  }
}

}  // namespace
}  // namespace torchsmash::testing
