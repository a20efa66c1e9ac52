#include <future>
#include <mutex>

#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using CollectTest = Seeded;
using CalibrationTest = Seeded;

/// Two layers, and a `forward` that each test writes.
struct Pair : nn::Module {
  using Body = std::function<Tensor(Pair&, const Tensor&)>;

  explicit Pair(Body given) : body(std::move(given)) {}
  Tensor forward(const Tensor& x) { return body(*this, x); }

  Body body;
  // In the reverse of the order in which they run.
  nn::Linear second = register_module("second", nn::Linear(nn::LinearOptions(32, 32).bias(false)));
  nn::Linear first = register_module("first", nn::Linear(32, 32));
};

Tensor in_turn(Pair& pair, const Tensor& x) { return pair.second(pair.first(x)); }

float peak_of(const Tensor& x) { return x.abs().max().item<float>(); }

float median_of(const Tensor& x) { return x.abs().flatten().msort()[x.numel() / 2].item<float>(); }

TEST_F(CollectTest, CountsEveryCallOfALayer) {
  Pair pair(
      [](Pair& p, const Tensor& x) { return p.second(p.first(100 * p.first(x)).flatten(0, 1)); });
  const Tensor x = at::randn({70, 3, 32});
  const Tensor again = 100 * pair.first(x);
  const Statistics maxima = collect(pair, DataModule::from_tensors(x));
  EXPECT_FLOAT_EQ(maxima["first"].at(0), peak_of(again));
  EXPECT_FLOAT_EQ(maxima["second"].at(0), peak_of(pair.first(again)));
  EXPECT_EQ(maxima.entries.at(0).layer, "first");
  EXPECT_EQ(source_of(pair.first->weight), nullptr);
  EXPECT_THAT(error_of([&] { return maxima["frist"]; }), HasSubstr("did you mean \"first\""));
}

TEST_F(CollectTest, PoolsTheCallsOfALayerAtAnyRank) {
  for (const Tensor& x : {at::randn({6, 32}), at::randn({6, 3, 32})}) {
    Pair pair([](Pair& p, const Tensor& input) { return p.second(p.first(p.first(input))); });
    const Statistics medians =
        collect(pair, DataModule::from_tensors(x),
                {.statistic = Statistic::kThreshold, .target_sparsity = 0.5});
    EXPECT_FLOAT_EQ(medians["first"].at(0), median_of(at::cat({x, pair.first(x)})));
    EXPECT_FLOAT_EQ(medians["second"].at(0), median_of(pair.first(pair.first(x))));
  }
}

TEST_F(CollectTest, ThresholdsAreExactWhateverTheBatches) {
  const nn::Conv2d layer(6, 4, 3);
  const Tensor x = at::randn({40, 6, 5, 5}) * at::logspace(-20, 20, 6).view({6, 1, 1});
  for (const int64_t batch_size : {1, 7, 40}) {
    for (const bool per_channel : {false, true}) {
      const Statistics result = collect(
          layer, DataModule::from_tensors(x, {}, batch_size),
          {.statistic = Statistic::kThreshold, .target_sparsity = 0.3, .per_channel = per_channel});
      const Tensor sorted = x.abs().transpose(0, 1).reshape({per_channel ? 6 : 1, -1}).t().msort();
      EXPECT_TRUE(at::tensor(result.entries.at(0).values).equal(sorted[sorted.size(0) * 3 / 10]));
    }
  }
}

TEST_F(CollectTest, AnObserverSeesTheUsersOwnCallsWhileItLives) {
  Pair pair(in_turn);
  const Tensor x = at::randn({4, 32});
  std::vector<Tensor> seen;
  {
    const InputObserver observer(
        pair, [&](const std::string&, const Tensor& input) { seen.push_back(input); },
        {.include = {"second"}});
    pair.forward(x);
  }
  pair.forward(x);
  ASSERT_EQ(seen.size(), 1);
  EXPECT_TRUE(close(seen[0], pair.first(x)));
}

TEST_F(CollectTest, BadInputIsNamed) {
  Pair pair(in_turn);
  const Tensor x = at::randn({4, 32});
  const DataModule data = DataModule::from_tensors(x);
  EXPECT_THAT(error_of([&] { collect(pair, {}); }), HasSubstr("no batches"));
  EXPECT_THAT(error_of([&] { collect(pair, data, {.target_sparsity = 50}); }), HasSubstr("0 to 1"));
  error_of([&] { collect(pair, DataModule::from_tensors(at::randn({4, 31}))); });
  EXPECT_EQ(source_of(pair.first->weight), nullptr);
  x[0][0] = NAN;
  EXPECT_THAT(collect(pair, DataModule::from_tensors(x)).warnings.at(0), HasSubstr("NaN"));
  EXPECT_THAT(error_of([&] { collect(pair, DataModule::from_tensors(x * NAN)); }),
              HasSubstr("nothing but NaN"));
}

/// Its thresholds show the median input that calibration gave each layer.
SmashConfig probe(const Tensor& x) {
  return config_of({"activation_sparsity:sparsity=0.5", "rtn:bits=2,activations=float"}, x);
}

float threshold_of(const nn::Linear& layer) {
  return stored(layer->weight).input_thresholds.item<float>();
}

TEST_F(CalibrationTest, ALayerGetsTheOutputsOfTheCompressedOnesBeforeIt) {
  Pair pair(in_turn);
  const Tensor x = at::randn({100, 32});
  EXPECT_THAT(other_warnings(smash(pair, probe(x)).report()), IsEmpty());
  EXPECT_FLOAT_EQ(threshold_of(pair.first), median_of(x));
  EXPECT_FLOAT_EQ(threshold_of(pair.second), median_of(pair.first(x)));
}

TEST_F(CalibrationTest, ADeeperModelIsNotRunMoreOften) {
  const auto runs = [](int depth) {
    nn::Sequential layers;
    for (int i = 0; i < depth; ++i) layers->push_back(nn::Linear(32, 32));
    int count = 0;
    const Model model(layers, [&](const std::vector<Tensor>& x) {
      ++count;
      return layers->forward(x[0]);
    });
    smash(model, config_of({"gptq:drift=true"}, at::randn({256, 32})));
    return count;
  };
  EXPECT_EQ(runs(2), runs(12));
}

TEST_F(CalibrationTest, BatchesMayTakeDifferentWays) {
  Pair pair([](Pair& p, const Tensor& x) {
    return x.min().item<float>() > 0 ? p.first(x) : p.second(x);
  });
  const Tensor positive = at::rand({64, 32}) + 1;
  const Tensor mixed = at::randn({96, 32});
  smash(pair, probe(at::cat({positive, mixed})));
  EXPECT_FLOAT_EQ(threshold_of(pair.first), median_of(positive));
  EXPECT_FLOAT_EQ(threshold_of(pair.second), median_of(mixed));
}

TEST_F(CalibrationTest, ALayerThatTheDataMissesGetsPlainRounding) {
  Pair pair([](Pair& p, const Tensor& x) { return p.first(x); });
  const SmashReport report = smash(pair, config_of({"gptq"}, at::randn({64, 32}))).report();
  EXPECT_EQ(report["first.weight"].remark, "");
  EXPECT_THAT(report["second.weight"].remark, HasSubstr("plain rounding"));
}

TEST_F(CalibrationTest, ModelsWhoseCallsCannotTakeTurnsAreStillCalibrated) {
  const Tensor x = at::randn({128, 32});
  const auto warnings_of = [&](const Pair::Body& body) {
    Pair pair(body);
    const Tensor middle = pair.first(x);
    const SmashReport report = smash(pair, probe(x)).report();
    EXPECT_FLOAT_EQ(threshold_of(pair.second), median_of(middle));
    return other_warnings(report);
  };
  std::mutex mutex;
  EXPECT_THAT(warnings_of([&](Pair& p, const Tensor& input) {
                const std::scoped_lock lock(mutex);
                return in_turn(p, input);
              }),
              ElementsAre(HasSubstr("one call run at a time")));
  EXPECT_THAT(warnings_of([](Pair& p, const Tensor& input) {
                return std::async(std::launch::async, [&] { return in_turn(p, input); }).get();
              }),
              ElementsAre(HasSubstr("threads of its own")));
  Tensor member;
  EXPECT_THAT(warnings_of([&](Pair& p, const Tensor& input) {
                member = input;
                p.first(input);
                return p.second(at::linear(member, p.first->weight + 0, p.first->bias));
              }),
              ElementsAre(HasSubstr("keeps state")));
}

TEST_F(CalibrationTest, ReachesRecurrentAndAttentionWeights) {
  struct Encoder : nn::Module {
    nn::LSTM lstm = register_module("lstm", nn::LSTM(32, 32));
    nn::TransformerEncoderLayer layer = register_module(
        "layer", nn::TransformerEncoderLayer(
                     nn::TransformerEncoderLayerOptions(32, 2).dim_feedforward(48).dropout(0)));
    Tensor forward(const Tensor& x) { return layer(std::get<0>(lstm(x))); }
  };
  const auto make = [] { return std::make_shared<Encoder>(); };
  const Tensor x = correlated(1024, 32).view({128, 8, 32});
  EXPECT_LT(held_out_error(make, {"gptq:bits=3,drift=true"}, x),
            0.6 * held_out_error(make, {"rtn:bits=3"}, x));
}

TEST_F(CalibrationTest, KeepsTheModeTheBuffersAndTheType) {
  Net net;
  net.to(at::kBFloat16);
  net.train();
  const Tensor x = correlated(256, 40).to(at::kBFloat16);
  smash(net, config_of({"gptq"}, x));
  EXPECT_TRUE(net.norm->is_training());
  EXPECT_EQ(zeros_of(net.norm->running_mean), 64);
  EXPECT_EQ(net.first->bias.scalar_type(), at::kBFloat16);
  EXPECT_EQ(net.forward(x).scalar_type(), at::kBFloat16);
}

TEST_F(CalibrationTest, AFailureOrACancellationChangesNothing) {
  Pair pair([](Pair& p, const Tensor& x) {
    const Tensor middle = p.first(x);
    if (x.size(0) < 32) throw std::overflow_error("a short batch");
    return p.second(middle);
  });
  const Tensor x = at::randn({200, 32});
  EXPECT_THROW(smash(pair, config_of({"gptq"}, x)), std::overflow_error);
  const auto cancel = [](const Progress& progress) {
    if (progress.done > 0) throw std::out_of_range("enough");
  };
  EXPECT_THROW(smash(pair, config_of({"gptq"}, x.slice(0, 0, 128)), cancel), std::out_of_range);
  EXPECT_EQ(source_of(pair.first->weight), nullptr);
  EXPECT_EQ(source_of(pair.second->weight), nullptr);
}

TEST_F(CalibrationTest, TellsTheTrueBitsBeforeItStarts) {
  std::string first_stage;
  const SmashReport report =
      preview(linear_of(at::randn({8, 576})),
              config_of({"gptq:bits=4,group_size=128"}, correlated(600, 576)),
              [&](const Progress& progress) {
                if (progress.done == 0) first_stage = progress.stage;
              });
  EXPECT_DOUBLE_EQ(report.bits(), 4 + 5 * 16.0 / 576);
  EXPECT_EQ(first_stage, "Compressing to 4.14 bits");
}

}  // namespace
}  // namespace torchsmash::testing
