// Usage: memory_benchmark [MODEL]
// The peak resident memory of a process that loads a Q4_0 language model, above that of one that
// loads a tiny layer.
#include <fmt/format.h>
#include <torch/nn/modules/linear.h>
#include <unistd.h>

#include <iostream>

#include "benchmarks/peak_memory.h"
#include "torchsmash/hub.h"

namespace torchsmash::benchmarks {
namespace {

namespace fs = std::filesystem;

void run(const std::string& source) {
  const fs::path folder = fs::temp_directory_path() / fmt::format("torchsmash-{}", ::getpid());
  peak_of([&] {
    const SmashConfig config = SmashConfig().add("rtn:format=q4_0");
    smash(hub::load_language_model(source, {.dtype = std::nullopt}), config).save(folder / "model");
    smash(torch::nn::Linear(64, 64), config).save(folder / "tiny");
  });
  const double tiny = peak_of([&] { load(*torch::nn::Linear(64, 64), folder / "tiny"); });
  const double loaded = peak_of([&] { hub::load_language_model(folder / "model"); });
  const double file = static_cast<double>(fs::file_size(folder / "model")) / 1e6;
  std::cout << fmt::format(
      "\n{} as Q4_0: {:.2f} bits a weight, in a file of {:.1f} MB.\n"
      "Loading it peaks {:.1f} MB above a tiny model; 1.3 x the file + 32 MB is {:.1f} MB.\n",
      source, inspect(folder / "model").bits(), file, loaded - tiny, 1.3 * file + 32);
  fs::remove_all(folder);
}

}  // namespace
}  // namespace torchsmash::benchmarks

int main(int argc, char** argv) try {
  torchsmash::benchmarks::run(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");
} catch (const torchsmash::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
