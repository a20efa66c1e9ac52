#include <numeric>

#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using Agent = Seeded;

Model function(std::function<Tensor(const Tensor&)> forward) {
  return {std::make_shared<nn::Module>("Function"), std::move(forward)};
}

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
  EXPECT_LE(result.value, exact);
  EXPECT_GT(result.value, 0.9 * exact);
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
