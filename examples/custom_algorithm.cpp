// Adds a quantizer, and asks for it by name: 4-bit RTN after clipping each row's outliers.
#include <torch/nn.h>

#include <iostream>

#include "torchsmash/torchsmash.h"

using namespace torchsmash;

struct Winsorize {
  double sigmas = 3;

  void declare(OptionList& list) {
    list.add("sigmas", sigmas, "where to clip, in standard deviations", {.min = 1, .max = 10});
  }
};

void winsorize(WeightWork& work, const Winsorize& options) {
  const torch::Tensor rows = work.matrix().to(torch::kFloat);
  const torch::Tensor limit = options.sigmas * rows.square().mean(1, /*keepdim=*/true).sqrt();
  work.weight = quantize_rtn(rows.clamp(-limit, limit), {.bits = 4, .group_size = 32});
}

int main() {
  register_algorithm({.name = "winsorize",
                      .stage = Stage::kQuantize,
                      .options = options_of<Winsorize>(),
                      .apply = winsorize});
  const torch::nn::Linear net(256, 64);
  std::cout << smash(net, SmashConfig().add("winsorize:sigmas=2.5")).report();
}
