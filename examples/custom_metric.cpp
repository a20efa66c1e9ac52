// Adds a metric, and asks for it by name: the largest change in a sample's output.
#include <torch/nn.h>

#include <iostream>

#include "torchsmash/torchsmash.h"

struct WorstChange : torchsmash::MeanMetric {
  WorstChange() : MeanMetric({.name = "worst_change", .unit = "logits"}, "pairwise") {}

  torch::Tensor score(const torch::Tensor& before, const torch::Tensor& after) override {
    return (after - before).abs().amax(1);
  }
};

int main() {
  using namespace torchsmash;
  register_metric("worst_change", [](const auto&) { return std::make_shared<WorstChange>(); });
  const torch::nn::Linear net(256, 10);
  EvaluationAgent agent(
      Task({"worst_change", "top1_agreement"}, DataModule::from_tensors(torch::randn({500, 256}))));
  agent.evaluate(net);
  std::cout << agent.evaluate(smash(net, SmashConfig().add(Rtn{.bits = 4})));
}
