// Compressing and evaluating a model that is on a GPU.
#include "tests/support/calibrated.h"
#include "torchsmash/weights/cuda_backend.h"

namespace torchsmash::testing {
namespace {

class SmashOnGpu : public Seeded {
 protected:
  void SetUp() override {
    Seeded::SetUp();
    try {
      check_device(at::kCUDA);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static std::shared_ptr<Net> net_on(at::Device device) {
    at::manual_seed(2);
    auto net = std::make_shared<Net>();
    net->to(device);
    return net;
  }

  const at::NoGradGuard no_grad;
};

TEST_F(SmashOnGpu, EveryAlgorithmLosesWhatItDoesOnTheCpu) {
  const Tensor x = correlated(64, 40);
  const Tensor expected = net_on(at::kCPU)->forward(x);
  for (const std::vector<std::string>& algorithms : std::vector<std::vector<std::string>>{
           {"rtn"},
           {"hadamard", "gptq:bits=3,drift=true"},
           {"sparsegpt:pattern=2:4", "half"},
           {"wanda", "awq"},
           {"activation_sparsity", "smoothquant", "static_activations"},
           {"rtn", "mixed_precision:max_weights=5000,bits=3/4,group_size=32"}}) {
    const auto on_cpu = net_on(at::kCPU);
    const auto on_gpu = net_on(at::kCUDA);
    smash(on_cpu, config_of(algorithms, x));
    EXPECT_THAT(smash(on_gpu, config_of(algorithms, x)).report()["first.weight"].kernel,
                HasSubstr("cuda/"));
    const double loss = relative_error(on_cpu->forward(x), expected);
    EXPECT_NEAR(relative_error(on_gpu->forward(x.cuda()).cpu(), expected), loss, 0.2 * loss)
        << algorithms.back();
  }
}

TEST_F(SmashOnGpu, MetricsEqualTheCpus) {
  const DataModule data =
      DataModule::from_tensors(at::randn({32, 40}), at::randint(10, {32}, at::kLong), 16);
  const std::vector<std::string> metrics = {
      "accuracy", "f1",   "perplexity", "kl_divergence", "top1_agreement", "cosine_similarity",
      "mse",      "sqnr", "sparsity",   "total_params",  "total_macs",     "disk_memory"};
  const auto evaluate_on = [&](at::Device device) {
    const auto net = net_on(device);
    EvaluationAgent agent(Task(metrics, data));
    agent.evaluate(net);
    return agent.evaluate(smash(net, SmashConfig().add("rtn:bits=3,activations=float")));
  };
  const Evaluation expected = evaluate_on(at::kCPU);
  const Evaluation found = evaluate_on(at::kCUDA);
  for (const std::string& name : metrics)
    EXPECT_NEAR(found[name].value, expected[name].value, 1e-3 * expected[name].value) << name;
}

TEST_F(SmashOnGpu, ASparsifierChoosesTheSameTwoOfFour) {
  const Tensor values = at::randint(-3, 4, {8, 16}).to(at::kFloat);
  const auto mask_on = [&](at::Device device) {
    DataNormSparsifier sparsifier(
        {.sparsity_level = 1, .sparse_block_shape = {1, 4}, .zeros_per_block = 2},
        {{"w", values.to(device)}});
    sparsifier.step();
    return sparsifier.get_mask("w").cpu();
  };
  EXPECT_TRUE(mask_on(at::kCUDA).equal(mask_on(at::kCPU)));
}

TEST_F(SmashOnGpu, CompileCanReplayACudaGraph) {
  torch::jit::Module module("M");
  module.register_parameter("weight", at::randn({32, 64}), /*is_buffer=*/false);
  module.define(
      "def forward(self, x):\n  return torch.linear(x, self.weight) + torch.ones([32], "
      "device=torch.device('cpu'))\n");
  const SmashConfig config = SmashConfig().add(Compile{.cuda_graph = true}).add("rtn:bits=8");
  EXPECT_THAT(error_of([&] { smash(module, config); }), HasSubstr("needs the model on a GPU"));
  const TemporaryFolder folder;
  module.save(folder / "in.pt");
  const SmashedModel smashed = smash(load_torchscript(folder / "in.pt", at::kCUDA), config);
  for (int i = 0; i < 2; ++i) {
    const Tensor x = at::randn({2, 64});
    EXPECT_TRUE(
        close(smashed.forward(x.cuda()).toTensor().cpu(), module.forward({x}).toTensor(), 0.02));
  }
  EXPECT_THAT(error_of([&] { smashed.forward(at::ones({2, 64})); }), HasSubstr("inputs on a GPU"));
}

}  // namespace
}  // namespace torchsmash::testing
