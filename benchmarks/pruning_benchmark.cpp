// The size and speed of a pruned 4096 x 4096 linear layer, against the same layer in float32.
#include <fmt/format.h>

#include <iostream>

#include "benchmarks/interleave.h"
#include "torchsmash/torchsmash.h"

namespace torchsmash::benchmarks {
namespace {

constexpr int64_t kSize = 4096;
constexpr int64_t kBytesInTurn = 200'000'000;  // Far more than a cache holds.
constexpr int kRounds = 9;

void run(const std::vector<std::string>& algorithms) {
  SmashConfig config;
  for (const std::string& algorithm : algorithms) config.add(algorithm);
  std::vector<at::Tensor> floats;
  std::vector<at::Tensor> pruned;
  WeightReport report;
  while (std::ssize(pruned) * report.resident_bytes < kBytesInTurn) {
    const torch::nn::Linear layer(kSize, kSize);
    if (std::ssize(floats) * report.original_bytes < kBytesInTurn)
      floats.push_back(layer->weight.clone());
    report = smash(layer, config).report()["weight"];
    pruned.push_back(layer->weight);
  }
  const auto share = [&](int64_t bytes) {
    return 100 * static_cast<double>(bytes) / static_cast<double>(report.original_bytes);
  };
  std::cout << fmt::format("| `{}` | {:.3f} | {:.1f}% | {:.1f}% |", fmt::join(algorithms, "`, `"),
                           report.bits(), share(report.bytes), share(report.resident_bytes));
  for (const int64_t rows : {1, 16, 256}) {
    const at::Tensor x = at::randn({rows, kSize});
    const auto time = [&x](const std::vector<at::Tensor>& weights) {
      const double seconds = seconds_of([&] {
        for (const at::Tensor& weight : weights) at::linear(x, weight);
      });
      return seconds / static_cast<double>(weights.size());
    };
    const auto standings =
        interleave({[&] { return time(pruned); }, [&] { return time(floats); }}, kRounds);
    std::cout << fmt::format(" {:.2f}x |", standings[1].ratio);
  }
  std::cout << '\n' << std::flush;
}

}  // namespace
}  // namespace torchsmash::benchmarks

int main() {
  using torchsmash::benchmarks::run;
  const at::NoGradGuard no_grad;
  std::cout << "\n| Algorithms | Bits | File | Memory | Speed, 1 row | 16 rows | 256 rows |\n"
               "|---|---|---|---|---|---|---|\n";
  run({"magnitude:sparsity=0.5"});
  run({"magnitude:sparsity=0.9"});
  run({"magnitude:pattern=2:4", "half"});
  run({"magnitude:pattern=2:4", "rtn:group_size=128"});
  run({"magnitude:sparsity=0.9", "rtn:bits=8"});
}
