// Layers that do not suit the kernels as well as large linear ones, against float32, in the cache.
#include <fmt/format.h>

#include <iostream>

#include "benchmarks/interleave.h"
#include "torchsmash/torchsmash.h"

namespace torchsmash::benchmarks {
namespace {

namespace nn = torch::nn;

double gain(const std::function<void()>& ours, const std::function<void()>& theirs) {
  constexpr int kRounds = 15;
  constexpr double kSecondsOfTurn = 0.01;
  theirs();
  const auto calls = static_cast<int>(kSecondsOfTurn / seconds_of(theirs)) + 1;
  const auto turn = [calls](const std::function<void()>& call) {
    return seconds_of([&] {
      for (int i = 0; i < calls; ++i) call();
    });
  };
  return interleave({[&] { return turn(ours); }, [&] { return turn(theirs); }}, kRounds)[1].ratio;
}

template <typename Layer>
void compare(const char* name, Layer exact, const at::Tensor& x) {
  std::cout << "| " << name << " |";
  for (const char* algorithm : {"rtn:bits=8", "rtn:bits=4", "half"}) {
    Layer packed(std::dynamic_pointer_cast<typename Layer::ContainedType>(exact->clone()));
    smash(packed, SmashConfig().add(algorithm));
    std::cout << fmt::format(" {:.2f}x |", gain([&] { packed(x); }, [&] { exact(x); }));
  }
  std::cout << '\n' << std::flush;
}

void compare_convolution(const char* name, const nn::Conv2dOptions& options, int64_t size) {
  const at::Tensor x = at::randn({1, options.in_channels(), size, size});
  compare(name, nn::Conv2d(options), x);
  compare("the same, channels-last", nn::Conv2d(options),
          x.contiguous(at::MemoryFormat::ChannelsLast));
}

void run() {
  using Options = nn::Conv2dOptions;
  const at::NoGradGuard no_grad;
  std::cout << "\n| Layer | 8 bits | 4 bits | `half` |\n|---|---|---|---|\n";
  compare("linear, 64 to 64, 1 row", nn::Linear(64, 64), at::randn({1, 64}));
  compare("linear, 512 to 10, 256 rows", nn::Linear(512, 10), at::randn({256, 512}));
  compare("linear, 20 to 256, 256 rows", nn::Linear(20, 256), at::randn({256, 20}));
  compare_convolution("3 x 3, 3 to 32 channels, stride 2, 224 pixels",
                      Options(3, 32, 3).stride(2).padding(1), 224);
  compare_convolution("3 x 3, 128 channels, 28 pixels", Options(128, 128, 3).padding(1), 28);
  compare_convolution("1 x 1, 64 to 256 channels, 56 pixels", Options(64, 256, 1), 56);
  compare_convolution("3 x 3, 256 channels in 8 groups, 28 pixels",
                      Options(256, 256, 3).padding(1).groups(8), 28);
  compare_convolution("3 x 3, 256 channels in 32 groups, 28 pixels",
                      Options(256, 256, 3).padding(1).groups(32), 28);
  compare_convolution("3 x 3 depthwise, 192 channels, 28 pixels",
                      Options(192, 192, 3).padding(1).groups(192), 28);
  compare("linear, 64 to 100,000, 1 row", nn::Linear(64, 100'000), at::randn({1, 64}));
  compare("128 rows of a 30,000 x 384 table", nn::Embedding(30'000, 384),
          at::randint(30'000, {128}));
  compare("256 bags of 32, from 1,000,000 x 64", nn::EmbeddingBag(1'000'000, 64),
          at::randint(1'000'000, {256, 32}));
}

}  // namespace
}  // namespace torchsmash::benchmarks

int main() { torchsmash::benchmarks::run(); }
