// Compressing and evaluating a model that is on a GPU.
#include <c10/core/CachingDeviceAllocator.h>

#include "tests/cuda/on_gpu.h"
#include "tests/support/calibrated.h"

namespace torchsmash::testing {
namespace {

class SmashOnGpu : public OnGpu {
 protected:
  static std::shared_ptr<Net> net_on(at::Device device) {
    at::manual_seed(2);
    auto net = std::make_shared<Net>();
    net->to(device);
    return net;
  }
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

TEST_F(SmashOnGpu, CalibrationWorksOnItsCallersStream) {
  const Tensor x = correlated(64, 40);
  const auto on_default = net_on(gpu);
  smash(on_default, config_of({"gptq:drift=true"}, x));
  const auto net = net_on(gpu);
  const Tensor expected = on_default->forward(x.to(gpu)).cpu();
  on_second_stream([&](c10::Stream stream) {
    const Model model(net, [&](const std::vector<Tensor>& inputs) {
      EXPECT_EQ(current_stream(), stream);
      return net->forward(inputs[0]);
    });
    smash(model, config_of({"gptq:drift=true"}, x));
    EXPECT_LT(error_between(net->forward(x.to(gpu)), expected), 1e-3);
  });
}

#ifndef SIMULATED_GPU
TEST_F(SmashOnGpu, CalibrationKeepsNoWorkspaceForEachBatch) {
  const auto net = net_on(gpu);
  auto& allocator = *c10::getDeviceAllocator(at::kCUDA);
  allocator.resetPeakStats(0);
  const int64_t before = allocator.getDeviceStats(0).allocated_bytes[0].current;
  smash(net,
        SmashConfig().add("gptq").add_data(DataModule::from_tensors(correlated(64, 40), {}, 1)));
  // It has room for the workspaces of the caller and of one batch.
  EXPECT_LT(allocator.getDeviceStats(0).allocated_bytes[0].peak - before, 80 << 20);
}
#endif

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
