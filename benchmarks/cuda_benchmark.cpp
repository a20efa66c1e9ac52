// Our fused CUDA kernels beside cuBLAS f16, PyTorch's 4-bit product and its 2:4 product.
//
// Each contender multiplies with several copies of the weight in turn, which together are far
// larger than the L2 cache: as a CUDA graph, and call by call. Contenders take turns, and times are
// medians. The 2:4 peer is cuSPARSELt with its default algorithm.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/quantize.h"
#include "torchsmash/weights/format/sparse_encoding.h"
#include "torchsmash/weights/packed/cuda_weight.h"

namespace {

using namespace torchsmash;
using at::Tensor;

constexpr int kReplays = 5;
constexpr int kRounds = 9;
const at::Device kGpu(at::kCUDA, 0);

/// They take 200 MB in the smallest format.
int64_t copies_for(int64_t size) { return 8 * (8192 / size) * (8192 / size); }

using Layer = std::function<Tensor(const Tensor&)>;

struct Contender {
  std::string name;
  std::function<Layer()> make_copy;
  Tensor values = {};  ///< If defined, its results are checked against these weights'.
  at::ScalarType type = at::kHalf;
  int64_t input_multiple = 1;  ///< It needs its inputs padded to this.
  std::vector<Layer> copies = {};
};

Contender ours(std::string name, const CompressedWeight& compressed) {
  const auto make_copy = [compressed]() -> Layer {
    const Tensor weight = at::empty(compressed.shape, at::device(kGpu).dtype(at::kHalf));
    pack(weight, compressed);
    return [weight](const Tensor& x) { return at::linear(x, weight); };
  };
  return {std::move(name), make_copy, compressed.dequantize().to(kGpu)};
}

std::vector<Contender> contenders_for(int64_t size) {
  const Tensor values = (0.02 * at::randn({size, size})).to(at::kHalf);
  const Tensor kept = prune_2of4(values.to(kGpu)).kept;
  const auto pruned = [&](const CompressedWeight& weight) {
    return encode(weight, to_bitmask(kept), {Encoding::Kind::kNm, {2, 4}});
  };
  const auto rounded = [&](int bits, int64_t group_size) {
    return quantize_to_nearest(values, {0, 1}, {.bits = bits, .group_size = group_size});
  };
  const auto dense = [=]() -> Layer {
    return [weight = values.to(kGpu)](const Tensor& x) { return at::linear(x, weight); };
  };
  const auto int4pack = [=]() -> Layer {
    const Tensor codes = at::_convert_weight_to_int4pack(
        at::randint(256, {size, size / 2}, at::device(kGpu).dtype(at::kByte)), 8);
    const Tensor scales = at::rand({size / 128, size, 2}, at::device(kGpu).dtype(at::kBFloat16));
    return [=](const Tensor& x) { return at::_weight_int4pack_mm(x, codes, 128, scales); };
  };
  const auto sparselt = [=]() -> Layer {
    return [weight = at::_cslt_compress(values.to(kGpu) * kept)](const Tensor& x) {
      return at::_cslt_sparse_mm(weight, x.t());
    };
  };
  return {{"cuBLAS f16", dense},
          ours("4-bit g128", rounded(4, 128)),
          ours("4-bit g32", rounded(4, 32)),
          ours("2:4 g128", pruned(rounded(4, 128))),
          ours("2:4 g32", pruned(rounded(4, 32))),
          ours("5-bit g32", rounded(5, 32)),
          ours("8-bit g128", rounded(8, 128)),
          ours("f16 2:4", pruned(float_weight(values))),
          {"PyTorch 4-bit", int4pack, {}, at::kBFloat16},
          {"PyTorch 2:4", sparselt, {}, at::kHalf, 8}};
}

std::function<void()> work_of(Contender& contender, int64_t inputs, int64_t size, bool as_graph) {
  while (std::ssize(contender.copies) < copies_for(size))
    contender.copies.push_back(contender.make_copy());
  const int64_t padded =
      (inputs + contender.input_multiple - 1) / contender.input_multiple * contender.input_multiple;
  const Tensor x = at::randn({padded, size}).to(kGpu, contender.type);
  if (contender.values.defined()) {
    const Tensor expected = at::linear(x.to(at::kFloat), contender.values);
    if (!((contender.copies[0](x) - expected).abs().max().item<double>() <
          3e-3 * expected.abs().max().item<double>()))
      throw std::logic_error(contender.name + " gives a wrong result");
  }
  const std::function<void()> calls = [x, &contender] {
    for (const Layer& layer : contender.copies) layer(x);
  };
  const auto replay = as_graph ? cuda_backend(kGpu).capture(calls, /*may_wait=*/true) : calls;
  return [replay, x] {
    for (int i = 0; i < kReplays; ++i) replay();
    x[0][0].cpu();  // It waits for them.
  };
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void print_row(std::vector<Contender>& contenders, int64_t inputs, int64_t size, bool as_graph) {
  std::vector<std::function<void()>> works(contenders.size());
  for (size_t i = 0; i < works.size(); ++i) {
    // It takes over ten times as long as cuBLAS there.
    if (contenders[i].name == "PyTorch 4-bit" && inputs > 512) continue;
    try {
      works[i] = work_of(contenders[i], inputs, size, as_graph);
    } catch (const std::exception& error) {
      if (!contenders[i].name.starts_with("PyTorch")) throw;
      std::cerr << contenders[i].name << " does not run: " << first_line(error) << '\n';
    }
  }
  std::vector<std::vector<double>> times(works.size());
  std::vector<std::vector<double>> gains(works.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < works.size(); ++i) {
      if (!works[i]) continue;
      const Stopwatch watch;
      works[i]();
      times[i].push_back(1000 * watch.milliseconds() /
                         static_cast<double>(copies_for(size) * kReplays));
      gains[i].push_back(times[0].back() / times[i].back());
    }
  }
  std::cout << fmt::format("| {} |", inputs);
  for (size_t i = 0; i < works.size(); ++i)
    std::cout << (works[i]
                      ? fmt::format(" {:.1f} µs, {:.2f}× |", median(times[i]), median(gains[i]))
                      : " none |");
  std::cout << '\n' << std::flush;
}

}  // namespace

int main() try {
  check_device(kGpu);
  const at::NoGradGuard no_grad;
  for (const int64_t size : {8192, 4096}) {
    std::vector<Contender> contenders = contenders_for(size);
    for (const bool as_graph : {true, false}) {
      std::cout << fmt::format("\n{0} × {0}, {1}\n\n| Rows |", size,
                               as_graph ? "as a graph" : "call by call");
      for (const Contender& contender : contenders) std::cout << ' ' << contender.name << " |";
      std::cout << '\n';
      for (const int64_t inputs :
           {1, 8, 16, 32, 64, 65, 128, 192, 256, 384, 512, 1024, 2048, 8192}) {
        if (as_graph || inputs <= 512) print_row(contenders, inputs, size, as_graph);
      }
    }
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << first_line(error) << '\n';
  return 1;
}
