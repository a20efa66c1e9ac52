// An application's own model, which knows nothing of torchsmash.
#pragma once

#include <torch/nn.h>

struct Classifier : torch::nn::Module {
  torch::nn::Embedding words = register_module("words", torch::nn::Embedding(5000, 256));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(256, 1024));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(1024, 10));

  torch::Tensor forward(const torch::Tensor& ids) {
    return head(torch::relu(hidden(words(ids).mean(1))));
  }
};

inline torch::Tensor example_sentence() { return torch::tensor({{17, 4021, 333, 8, 1999}}); }
