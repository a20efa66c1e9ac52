// Usage: script_benchmark DATA FLOAT_FILE [COMPRESSED_FILE]...
// The time of a call on the first sample: the float file under LibTorch's own loader, and each
// compressed file under that and under ours.
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

#include "benchmarks/interleave.h"
#include "torchsmash/torchsmash.h"

int main(int argc, char** argv) try {
  using namespace torchsmash;
  constexpr int kRounds = 15;
  if (argc < 3)
    throw std::invalid_argument("usage: script_benchmark DATA FLOAT_FILE [COMPRESSED_FILE]...");
  const at::NoGradGuard no_grad;
  std::vector<Model> models;
  for (int i = 2; i < argc; ++i) {
    models.emplace_back(torch::jit::load(argv[i]))
        .set_name(fmt::format("{}, torch::jit::load", argv[i]));
    if (i > 2)
      models.emplace_back(load_torchscript(argv[i]))
          .set_name(fmt::format("{}, load_torchscript", argv[i]));
  }
  const Batch batch = DataModule::from_safetensors(argv[1], models[0].input_names()).batch(0);
  std::vector<std::function<double()>> contenders;
  for (const Model& model : models) {
    const auto call = [&] { model.forward(batch.inputs); };
    for (int i = 0; i < 3; ++i) call();  // The JIT optimizes meanwhile.
    contenders.emplace_back([call] {
      call();  // So each is timed with the cache as it has it when it runs alone.
      return benchmarks::seconds_of(call);
    });
  }
  const auto standings = benchmarks::interleave(contenders, kRounds);
  for (size_t i = 0; i < models.size(); ++i) {
    std::cout << fmt::format("| {} | {:.1f} ms | {:.2f}x |\n", models[i].name(),
                             1000 * standings[i].seconds, 1 / standings[i].ratio);
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
