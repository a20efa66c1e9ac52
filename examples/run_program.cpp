// Runs a torch.export program that takes an image, compressed or not, with no Python.
// Usage: run_program MODEL.pt2
#include <ATen/ATen.h>

#include <iostream>

#include "torchsmash/runtime.h"

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: run_program MODEL.pt2");
  const torchsmash::Program program = torchsmash::load_program(argv[1]);

  const at::NoGradGuard no_grad;
  const at::Tensor image = at::rand({1, 3, 224, 224});
  const at::Tensor logits = program.forward({image}).toTensor();
  std::cout << "class " << logits.argmax().item<int64_t>() << " of " << logits.size(1) << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
