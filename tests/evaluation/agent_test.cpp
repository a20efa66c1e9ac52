#include <numeric>

#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using Agent = Seeded;

double exact_divergence(const Tensor& p, const Tensor& q) {
  const Tensor log_p = p.to(at::kDouble).log_softmax(-1);
  return (log_p.exp() * (log_p - q.to(at::kDouble).log_softmax(-1))).sum(-1).mean().item<double>();
}

TEST_F(Agent, UniformLogitsOverSixteenTokensHavePerplexitySixteen) {
  std::vector<int64_t> tokens(100);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int64_t>(i % 16);
  EvaluationAgent agent(Task({"perplexity"}, DataModule::from_tokens(tokens, {.context = 32})));
  const MetricResult result = agent.evaluate(
      function([](const Tensor& ids) { return at::zeros({1, ids.size(1), 16}); }))["perplexity"];
  EXPECT_NEAR(result.value, 16, 1e-4);
  EXPECT_EQ(result.protocol["scored"], 96);
  EXPECT_EQ(result.protocol["window"], 32);
  EXPECT_EQ(result.protocol["stride"], 32);
  EXPECT_TRUE(result.protocol.contains("data_hash") && result.protocol.contains("start_token"));
}

TEST_F(Agent, ComparesWithTheFirstModelAfterItWasCompressedInPlace) {
  const auto net = std::make_shared<Net>();
  const Tensor x = at::randn({50, 40});
  const Tensor labels = at::randint(10, {50});
  const Tensor before = net->forward(x);
  EvaluationAgent agent(Task({"kl_divergence", "Perplexity", "latency", "disk_memory"},
                             DataModule::from_tensors(x, labels, 16)));
  const Evaluation first = agent.evaluate(net);
  EXPECT_FALSE(first.contains("kl_divergence"));
  EXPECT_NEAR(first["perplexity"].value,
              at::cross_entropy_loss(before, labels).exp().item<double>(), 1e-4);
  EXPECT_EQ(agent.evaluate(net)["kl_divergence"].value, 0);

  const SmashedModel smashed = smash(net, SmashConfig().add("rtn:bits=2"));
  const Evaluation second = agent.evaluate(smashed);
  const double expected = exact_divergence(before, net->forward(x));
  EXPECT_NEAR(second["kl_divergence"].value, expected, 1e-3 * expected);
  EXPECT_GT(*second["kl_divergence"].standard_error, 0);
  EXPECT_GE(second["latency"].protocol["p95"].get<double>(), second["latency"].value);
  const TemporaryFolder folder;
  smashed.save(folder / "net");
  EXPECT_EQ(second["disk_memory"].protocol["bytes"], std::filesystem::file_size(folder / "net"));
  EXPECT_EQ(second.to_json()["metrics"]["latency"]["unit"], "ms");
}

TEST_F(Agent, ALargeReferenceKeepsItsLikeliestClassesAndSaysSo) {
  // The size is estimated from the first batch, so one large batch ahead of many tiny ones will do.
  std::vector<Batch> batches(300, {{at::randn({1, 20000}) * 5}});
  batches[0] = {{at::randn({100, 20000}) * 5}};
  std::vector<Tensor> inputs;
  inputs.reserve(batches.size());
  for (const Batch& batch : batches) inputs.push_back(batch.inputs[0]);
  EvaluationAgent agent(Task({"kl_divergence"}, DataModule(batches)));
  agent.evaluate(function([](const Tensor& x) { return x; }));
  const auto noisy = [](const Tensor& x) { return x + 0.5 * (x * 100).sin(); };
  const MetricResult result = agent.evaluate(function(noisy))["kl_divergence"];
  const double exact = exact_divergence(at::cat(inputs), noisy(at::cat(inputs)));
  EXPECT_EQ(result.protocol["classes"], "top 256 and the rest");
  EXPECT_NEAR(result.value, exact, 0.01 * exact);
}

TEST_F(Agent, TheSketchOfAFlatDistributionStillSeesItsTail) {
  const Tensor x = at::randn({8, 50, 5000});  // The 256 likeliest classes hold a quarter.
  EvaluationAgent agent(Task("kl_divergence:classes=top", DataModule::from_tensors(x, {}, 3)));
  const auto logits = [](const std::function<Tensor(const Tensor&)>& forward) {
    Model model = function(forward);
    model.set_class_axis(-1);
    return model;
  };
  const Model same = logits([](const Tensor& input) { return input; });
  agent.evaluate(same);
  EXPECT_EQ(agent.evaluate(same)["kl_divergence"].value, 0);
  for (const double noise : {0.02, 0.3, 2.0}) {
    const auto noisy = [=](const Tensor& input) { return input + noise * (input * 1000).sin(); };
    const double exact = exact_divergence(x, noisy(x));
    EXPECT_NEAR(agent.evaluate(logits(noisy))["kl_divergence"].value, exact, 0.02 * exact);
  }
}

/// Gives the first element of each argument as a digit.
struct Spy : MeanMetric {
  explicit Spy(const std::string& call_type) : MeanMetric({.name = call_type}, call_type) {}
  Tensor score(const Tensor& first, const Tensor& second) override {
    return second.defined() ? 10 * first + second : first;
  }
};

TEST_F(Agent, CallTypesChooseTheArguments) {
  // The input is 1, the label 2, the reference's output 3 and the model's 4.
  const std::map<std::string, double> expected = {
      {"y_gt", 42},          {"gt_y", 24},     {"x_gt", 12},  {"gt_x", 21},
      {"x_y", 14},           {"y_x", 41},      {"y", 4},      {"pairwise_y_gt", 34},
      {"pairwise_gt_y", 43}, {"pairwise", 34}, {"single", 42}};
  Task task({"total_params"}, DataModule::from_tensors(at::ones({5}), at::full({5}, 2.0), 2));
  for (const auto& [type, value] : expected) task.add(std::make_shared<Spy>(type));
  EvaluationAgent agent(task);
  int calls = 0;
  EXPECT_FALSE(
      agent.evaluate(function([](const Tensor& x) { return x + 2; })).contains("pairwise"));
  const Evaluation result = agent.evaluate(function([&](const Tensor& x) {
    ++calls;
    return x.add_(3);
  }));
  for (const auto& [type, value] : expected) EXPECT_EQ(result[type].value, value) << type;
  EXPECT_EQ(calls, 3);

  Spy spy("gt_y");
  spy.set_call_type("pairwise");
  EXPECT_EQ(spy.call_type(), "pairwise_gt_y");
  spy.set_call_type("Single");
  EXPECT_EQ(spy.call_type(), "gt_y");
  EXPECT_THAT(error_of([] { make_metric("sharpness:call_type=pairwise"); }),
              HasSubstr("cannot be pairwise"));
  EXPECT_THAT(error_of([] { make_metric("latency:call_type=y"); }), HasSubstr("no call type"));
}

TEST_F(Agent, TakesNamesInstancesAndNamedRequests) {
  struct Constant : BaseMetric {
    explicit Constant(double value)
        : BaseMetric({.name = "own", .unit = "u"}), result{.value = value} {}
    MetricResult compute(const Model& /*model*/, const DataModule& /*data*/) override {
      return result;
    }
    MetricResult result;
  };
  const auto make = [](const nlohmann::json& options) {
    return std::make_shared<Constant>(options.value("of", 0.0));
  };
  register_metric("Constant", make);
  EXPECT_THAT(error_of([&] { register_metric("mse", make); }), HasSubstr("already"));
  const DataModule data = DataModule::from_tensors(at::randn({9, 40}), at::randint(10, {9}));
  const Task task({"accuracy:k=5", "classification_quality", "constant:of=2.5",
                   std::make_shared<Constant>(7), "F1"},
                  data);
  std::vector<std::string> names;
  names.reserve(task.metrics().size());
  for (const auto& metric : task.metrics()) names.push_back(metric->info().name);
  EXPECT_THAT(names, ::testing::ElementsAre("accuracy:k=5", "accuracy", "precision", "recall", "f1",
                                            "constant", "own"));
  const Evaluation result = EvaluationAgent(task).evaluate(std::make_shared<Net>());
  EXPECT_EQ(result["constant"].value, 2.5);
  EXPECT_EQ(result["own"].unit, "u");
  EXPECT_EQ(result["accuracy:k=5"].protocol["k"], 5);
  EXPECT_THAT(error_of([&] { return Task("accuracy:kk=1", data); }),
              HasSubstr("did you mean \"k\""));
  EXPECT_THAT(error_of([&] { return Task("accuracy:k=0", data); }), HasSubstr("1 and up"));
  EXPECT_EQ(Task("efficiency:runs=5", data).metrics().size(), 7);
  EXPECT_THAT(error_of([&] { return Task("efficiency:k=5", data); }), HasSubstr("no metric of"));
  EXPECT_THAT(error_of([&] { return Task("fid", data); }), HasSubstr("fid:network=FILE"));
  EXPECT_THAT(error_of([&] {
                EvaluationAgent(Task(std::make_shared<Constant>(NAN), data))
                    .evaluate(std::make_shared<Net>());
              }),
              HasSubstr("is NaN"));
}

TEST_F(Agent, SpillsTheReferenceOnceAndLeavesNoFile) {
  const TemporaryFolder folder;
  const Tensor x = at::randn({40, 25});
  EvaluationAgent agent(Task({"mse", "sqnr", "kl_divergence"}, DataModule::from_tensors(x, {}, 10)),
                        {}, {.memory_bytes = 1500, .folder = folder.path()});
  const Tensor reused = at::empty({10, 25});
  agent.evaluate(function([&](const Tensor& input) { return reused.copy_(input); }));
  const Evaluation result =
      agent.evaluate(function([](const Tensor& input) { return 1.1 * input; }));
  EXPECT_NEAR(result["sqnr"].value, 20, 1e-4);
  EXPECT_EQ(result["mse"].protocol["spilled_bytes"], 3000);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(Agent, TheErrorOfAMeanCountsSamplesNotTheirPositions) {
  // Each of 100 samples is all right or all wrong, at all of its 50 positions.
  const Tensor labels = at::arange(100).remainder(2).unsqueeze(1).expand({100, 50});
  EvaluationAgent agent(Task({"accuracy", "f1:average=micro"},
                             DataModule::from_tensors(at::zeros_like(labels), labels, 7)));
  const Evaluation result = agent.evaluate(function([](const Tensor& x) { return x; }));
  EXPECT_EQ(result["accuracy"].value, 0.5);
  EXPECT_NEAR(*result["accuracy"].standard_error, 0.5 / std::sqrt(99), 1e-9);
  EXPECT_NEAR(*result["f1"].standard_error, 0.5 / std::sqrt(99), 1e-9);
}

TEST_F(Agent, NoQualityMetricAveragesInWhatIsBroken) {
  const Tensor images = at::rand({4, 3, 16, 16});
  Model same = function([](const Tensor& x) { return x; });
  same.set_class_axis(-1);
  for (const std::string metric :
       {"mse", "sqnr", "psnr", "ssim", "cosine_similarity", "kl_divergence", "accuracy", "f1"}) {
    const auto against = [&](const Tensor& inputs, const Tensor& labels) {
      return error_of([&] {
        EvaluationAgent(
            Task(metric + ":call_type=single", DataModule::from_tensors(inputs, labels, 2)))
            .evaluate(same);
      });
    };
    const Tensor broken = images.clone();
    broken[3][0][0][0] = NAN;
    EXPECT_THAT(against(images, {}), AllOf(HasSubstr(metric), HasSubstr("needs labels")));
    EXPECT_THAT(against(images, images.slice(1, 0, 1)), HasSubstr("[2, 1, 16, 16]"));
    EXPECT_THAT(against(broken, images),
                HasSubstr("output of Function has NaN or infinity at sample 3"));
    EXPECT_THAT(against(images, broken), HasSubstr("label has NaN or infinity at sample 3"));
  }
  EvaluationAgent agent(Task("sharpness", DataModule::from_tensors(255 * images)));
  EXPECT_THAT(error_of([&] { agent.evaluate(same); }), HasSubstr("set the options min and max"));
}

TEST_F(Agent, ScoresProbabilitiesAsProbabilities) {
  const Tensor x = at::randn({20, 5});
  EvaluationAgent agent(Task({"kl_divergence"}, DataModule::from_tensors(x)));
  agent.evaluate(function([](const Tensor& input) { return input.softmax(-1); }));
  const Evaluation result =
      agent.evaluate(function([](const Tensor& input) { return (-input).softmax(-1); }));
  EXPECT_NEAR(result["kl_divergence"].value, exact_divergence(x, -x), 1e-5);
}

TEST_F(Agent, NamesWhatItCannotScore) {
  const Tensor x = at::randn({4, 5});
  const auto scoring = [&](const char* metric, const Tensor& labels, const Model& model) {
    return error_of([&] {
      EvaluationAgent(Task({metric}, DataModule::from_tensors(x, labels))).evaluate(model);
    });
  };
  const Model same = function([](const Tensor& input) { return input; });
  EXPECT_THAT(scoring("kl_divergence", {}, nn::Linear(5, 1)), HasSubstr("one score a sample"));
  EXPECT_THAT(scoring("perplexty", {}, same), HasSubstr("did you mean \"perplexity\""));
  EXPECT_THAT(scoring("perplexity", {}, same), HasSubstr("needs labels"));
  EXPECT_THAT(scoring("perplexity", at::full({4}, 5), same), HasSubstr("label 5 is outside"));
  EXPECT_THAT(scoring("perplexity", at::full({4, 2}, 0), same), HasSubstr("[4, 2]"));
  EXPECT_THAT(error_of([] { return Task({"latency"}); }), HasSubstr("latency needs data"));

  EvaluationAgent agent(Task({"kl_divergence"}, DataModule::from_tensors(x)));
  EXPECT_THAT(
      error_of([&] { agent.evaluate(function([](const Tensor& input) { return input.log(); })); }),
      HasSubstr("NaN"));
  EXPECT_FALSE(agent.evaluate(same).contains("kl_divergence"));
  EXPECT_THAT(
      error_of([&] { agent.evaluate(function([](const Tensor& input) { return input.t(); })); }),
      HasSubstr("shape [5, 4]"));
}

}  // namespace
}  // namespace torchsmash::testing
