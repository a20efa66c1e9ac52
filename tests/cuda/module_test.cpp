// Packed modules on a GPU, which is simulated if LibTorch has no CUDA. It needs only the runtime.
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include "tests/cuda/on_gpu.h"
#include "torchsmash/runtime.h"
#include "torchsmash/runtime/cuda_graphs.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/quantize.h"
#include "torchsmash/weights/packed/shared_input.h"

namespace torchsmash::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using ::testing::HasSubstr;

CompressedWeight rounded(const Tensor& weight, const QuantScheme& format = {}) {
  return quantize_to_nearest(weight.detach(), matrix_axes(weight.dim(), 0), format);
}

const PackedWeight& packed_of(const Tensor& weight) { return *source_of(weight)->packed; }

TEST_F(OnGpu, LowRankFactorsRunAloneAndBesideCodes) {
  for (const bool has_codes : {false, true}) {
    nn::Linear layer(64, 48);
    CompressedWeight weight = has_codes
                                  ? rounded(layer->weight)
                                  : CompressedWeight{.shape = {48, 64}, .axes = {0, 1}, .bits = 0};
    weight.low_rank_up = at::randn({48, 5}).to(at::kHalf);
    weight.low_rank_down = at::randn({5, 64}).to(at::kHalf);
    pack(layer->weight, weight);
    const Tensor values = weight.dequantize().to(at::kDouble);
    const Tensor x = at::randn({3, 64});
    const Tensor expected = at::linear(x.to(at::kDouble), values, layer->bias.to(at::kDouble));
    layer->to(gpu);
    EXPECT_LT(error_between(layer(x.to(gpu)), expected), 5e-3);
    EXPECT_LT(error_between(dense(layer->weight), values), 1e-5);
    EXPECT_EQ(packed_of(layer->weight).unpack().format(), weight.format());
  }
}

struct Tiny : nn::Module {
  Tiny()
      : table(register_module("table", nn::Embedding(50, 64))),
        conv(register_module("conv", nn::Conv1d(64, 64, 1))),
        wide(register_module("wide", nn::Linear(64, 1100))),
        back(register_module("back", nn::Linear(1100, 64))) {}

  Tensor forward(const Tensor& ids) {
    const Tensor x = conv(table(ids).mT()).mT();
    return at::linear(back(wide(x).relu()), table->weight);
  }

  void compress() {
    for (const Tensor& weight : {table->weight, conv->weight, wide->weight, back->weight})
      pack(weight, rounded(weight.cpu(), {.bits = weight.is_same(table->weight) ? 8 : 4}));
  }

  nn::Embedding table;
  nn::Conv1d conv;
  nn::Linear wide, back;
};

TEST_F(OnGpu, AModuleMovesRunsAndIsSavedPacked) {
  Tiny net;
  net.compress();
  const Tensor ids = at::randint(50, {2, 5}, at::kLong);
  const Tensor expected = net.forward(ids);
  net.to(gpu);
  EXPECT_EQ(packed_of(net.back->weight).cuda()->kernel(at::kFloat), "cuda/mma_w4");
  EXPECT_LT(packed_of(net.back->weight).resident_bytes(), 64 * 1100 * 5 / 8);
  const Tensor output = net.forward(ids.to(gpu));
  EXPECT_LT(error_between(output, expected), 0.02);
  EXPECT_EQ(packed_of(net.back->weight).calls().dense + packed_of(net.table->weight).calls().dense,
            0);

  const TemporaryFolder folder;
  save(net, folder / "net");
  Tiny loaded;
  loaded.to(gpu);
  load(loaded, folder / "net");
  EXPECT_TRUE(packed_of(loaded.back->weight).device().is_cuda());
  EXPECT_TRUE(loaded.forward(ids.to(gpu)).equal(output));
  loaded.to(at::kHalf);
  EXPECT_LT(error_between(loaded.forward(ids.to(gpu)), expected), 0.02);
  unpack(loaded);
  EXPECT_LT(error_between(loaded.forward(ids.to(gpu)), expected), 0.02);

  const std::weak_ptr<const PackedWeight> copy = source_of(net.back->weight)->packed;
  EXPECT_EQ(source_of(net.back->weight.cpu().to(gpu))->packed, copy.lock());
  EXPECT_THAT([&] { net.wide(at::ones({1, 64})); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("device")));
  net.to(at::kCPU);
  EXPECT_TRUE(copy.expired());
  EXPECT_TRUE(net.forward(ids).equal(expected));
  EXPECT_THAT(error_of([&] { net.wide->weight.to(at::kMeta); }), HasSubstr("not on meta"));
}

TEST_F(OnGpu, ProductsMatchTheCpuInEveryFormatAndType) {
  const Tensor values = at::randn({37, 268});
  const Tensor kept = to_bitmask(prune_2of4(values.to(gpu)).kept);
  const Encoding two_of_four = {Encoding::Kind::kNm, {2, 4}};
  const auto as_trellis = [&](int bits, int64_t group_size) {
    CompressedWeight weight = rounded(values, {Grid::kSymmetric, bits, group_size});
    weight.codec = "trellis";
    weight.codebook = at::randint(-15, 15, {2, bits == 3 ? 8 : 16}, at::kFloat);
    return weight;
  };
  const std::vector<std::pair<CompressedWeight, std::string>> weights = {
      {rounded(values, {Grid::kZeroPoint, 3, 64}), "cuda/mma_w4"},
      {rounded(values, {Grid::kSymmetric, 5, 268}), "cuda/mma_w5"},
      {rounded(values, {Grid::kSymmetric, 6, 128}), "cuda/mma_w8"},
      {encode(rounded(values), kept, two_of_four), "cuda/mma_w4_sparse"},
      {encode(float_weight(values.to(at::kHalf)), kept, two_of_four), "cuda/mma_w16_sparse"},
      {encode(rounded(values, {Grid::kNf4}), to_bitmask(values.gt(0)), {Encoding::Kind::kBitmask}),
       "cuda/dequantize"},
      {as_trellis(3, 268), "cuda/dequantize"},
      {as_trellis(5, 64), "cuda/dequantize"}};
  for (const auto& [compressed, kernel] : weights) {
    const Tensor exact = compressed.dequantize().to(at::kDouble);
    for (const auto& [type, bound] : {std::pair(at::kHalf, 3e-3),
                                      {at::kBFloat16, 2e-2},
                                      {at::kFloat, 2e-2},
                                      {at::kDouble, 1e-6}}) {
      const Tensor weight = values.to(gpu, type);
      pack(weight, compressed);
      const bool is_fused =
          weight.element_size() == 2 || (type == at::kFloat && compressed.bits <= 8);
      EXPECT_EQ(packed_of(weight).cuda()->kernel(type), is_fused ? kernel : "cuda/dequantize");
      for (const int64_t inputs : {3, 65}) {
        const Tensor x = at::randn({inputs, 268}).to(type);
        const Tensor bias = at::randn({30}).to(type);
        EXPECT_LT(error_between(
                      at::linear(x.to(gpu), weight.slice(0, 5, 35), bias.to(gpu)),
                      at::linear(x.to(at::kDouble), exact.slice(0, 5, 35), bias.to(at::kDouble))),
                  bound)
            << kernel << ' ' << type << ' ' << inputs;
      }
      EXPECT_EQ(at::linear(at::empty({0, 268}, weight.options()), weight).size(1), 37);
    }
  }
}

TEST_F(OnGpu, ManyRowsAreDequantizedAndCountedAsThat) {
  const CompressedWeight compressed = rounded(at::randn({40, 64}));
  const Tensor weight = at::empty({40, 64}, at::device(gpu).dtype(at::kHalf));
  pack(weight, compressed);
  for (const int64_t inputs : {65, 70000}) {
    const Tensor x = at::randn({inputs, 64}).to(at::kHalf);
    EXPECT_LT(error_between(at::linear(x.to(gpu), weight),
                            at::linear(x.to(at::kFloat), compressed.dequantize())),
              3e-3);
  }
  EXPECT_EQ(packed_of(weight).calls().fused, 1);
  EXPECT_EQ(packed_of(weight).calls().dense, 1);
}

TEST_F(OnGpu, OnlyEqualTransformsOfTheSameInputShareAResult) {
  const Tensor scales = at::rand({64}) + 0.5;
  const InputTransform transform = InputTransform{.scales = scales, .rotation = 32}.to(gpu);
  const Tensor x = at::randn({2, 64}).to(gpu, at::kHalf);
  Tensor first;
  const auto is_first = [&](const InputTransform& other, const Tensor& input) {
    return SharedInput::transformed(other.to(gpu), input).is_same(first);
  };
  {
    const SharedInput shared(x);
    first = SharedInput::transformed(transform, x);
    EXPECT_FALSE(is_first(transform, x.clone()));
    EXPECT_TRUE(is_first({.scales = scales.clone(), .rotation = 32}, x));
    EXPECT_FALSE(is_first({.scales = scales, .rotation = 64}, x));
    first = SharedInput::transformed(transform, x);
    EXPECT_FALSE(is_first({.scales = -scales, .rotation = 32}, x));
    first = SharedInput::transformed(transform, x);
  }
  EXPECT_FALSE(is_first(transform, x));
}

TEST_F(OnGpu, TheBatcherWorksOnItsCallersStream) {
  Tiny net;
  net.compress();
  const Tensor ids = at::randint(50, {2, 5}, at::kLong);
  const Tensor expected = net.forward(ids);
  net.to(gpu);
  on_second_stream([&](c10::Stream stream) {
    const Batcher batcher([&](const std::vector<Tensor>& inputs) -> c10::IValue {
      EXPECT_EQ(current_stream(), stream);
      return net.forward(inputs[0]);
    });
    EXPECT_LT(error_between(batcher.forward({ids.to(gpu)}).toTensor(), expected), 0.02);
  });
}

// On Hopper each kernel may start before the last has ended, and gets memory that it has just
// freed.
TEST_F(OnGpu, AChainOfProductsGivesWhatSingleOnesDo) {
  CompressedWeight compressed = rounded(at::randn({256, 256}) / 16);
  compressed.rotation = 128;
  const Tensor weight = at::empty({256, 256}, at::device(gpu).dtype(at::kHalf));
  pack(weight, compressed);
  Tensor chained = at::randn({3, 256}).to(gpu, at::kHalf);
  Tensor single = chained;
  for (int i = 0; i < 20; ++i) chained = at::linear(chained, weight);
  for (int i = 0; i < 20; ++i) single = at::linear(single, weight).cpu().to(gpu);
  EXPECT_TRUE(chained.equal(single));
}

TEST_F(OnGpu, InputTransformsMatchTheCpuAndInputsNeedNoAlignment) {
  for (const int64_t rotation : {8, 512}) {
    CompressedWeight compressed = rounded(at::randn({20, 512}));
    compressed.activations = Activations::kFloat;
    compressed.input_thresholds = at::rand({512});
    compressed.input_scales = (at::rand({512}) + 0.5).to(at::kHalf);
    compressed.rotation = rotation;
    compressed.input_range = {8, 0.02F, 100};
    compressed.output_bias = at::randn({20});
    const Tensor weight = at::empty({20, 512});
    pack(weight, compressed);
    const Tensor x = at::randn({4, 512});
    EXPECT_LT(error_between(at::linear(x.to(gpu), weight.to(gpu)), at::linear(x, weight)), 2e-3);
    EXPECT_LT(error_between(dense(weight.to(gpu)), compressed.dequantize()), 1e-5);
    EXPECT_TRUE(packed_of(weight.to(gpu)).unpack().dequantize().equal(compressed.dequantize()));
  }
  const Tensor weight = at::empty({20, 64}, at::device(gpu).dtype(at::kHalf));
  pack(weight, rounded(at::randn({20, 64})));
  const Tensor shifted = at::randn({65}).to(gpu, at::kHalf).slice(0, 1);
  EXPECT_TRUE(at::linear(shifted, weight).equal(at::linear(shifted.clone(), weight)));
}

TEST_F(OnGpu, RecurrentLayersMoveAndKeepTheirCorrections) {
  const Tensor x = at::randn({3, 2, 32});
  const auto check = [&](auto layer) {
    for (const Tensor& weight : layer->parameters()) {
      if (weight.dim() < 2) continue;
      CompressedWeight compressed = rounded(weight);
      compressed.output_bias = at::randn({weight.size(0)});
      pack(weight, compressed);
    }
    const Tensor expected = std::get<0>(layer->forward(x));
    layer->to(gpu);
    EXPECT_LT(error_between(std::get<0>(layer->forward(x.to(gpu))), expected), 0.02);
  };
  check(nn::LSTM(32, 32));
  check(nn::GRU(32, 32));
  check(nn::RNN(32, 32));
}

TEST_F(OnGpu, BagsMatchTheCpus) {
  const Tensor ids = at::tensor({3, 1, 3, 7, 7, 0}, at::kLong).view({2, 3});
  for (const std::optional<int64_t> padding : {std::optional<int64_t>(), {-1}}) {
    nn::EmbeddingBag bag(nn::EmbeddingBagOptions(8, 40).mode(torch::kMean).padding_idx(padding));
    pack(bag->weight, rounded(at::randn({8, 40})));
    const Tensor expected = bag(ids);
    bag->to(gpu);
    EXPECT_LT(error_between(bag(ids.to(gpu)), expected), 1e-5);
  }
}

TEST_F(OnGpu, PruningThereGivesAWeightThatCanBeStored) {
  const Tensor values = at::randn({9, 70}).to(at::kHalf);
  const Pruned2of4 pruned = prune_2of4(values.to(gpu));
  const CompressedWeight weight{.shape = {9, 70},
                                .axes = {0, 1},
                                .values = pruned.values.cpu().flatten(),
                                .positions = pruned.positions.cpu(),
                                .pattern = {2, 4}};
  EXPECT_TRUE(weight.dequantize().equal((values * pruned.kept.cpu()).to(at::kFloat)));
  EXPECT_EQ(pruned.kept.sum().item<int64_t>(), 9 * 36);
}

TEST_F(OnGpu, ACudaGraphGivesWhatTheModuleDoes) {
  Tiny net;
  net.to(gpu, at::kHalf);
  CudaGraphs graphs([&](std::vector<Tensor>& inputs) { return net.forward(inputs[0]); },
                    tensors_of(net));
  std::vector<std::pair<Tensor, Tensor>> results;
  for (const int64_t length : {3, 3, 4, 3, 3}) {
    if (results.size() == 3) net.compress();
    const Tensor ids = at::randint(50, {1, length}, at::kLong).to(gpu);
    results.emplace_back(graphs.run({ids}).toTensor(), net.forward(ids));
  }
  for (const auto& [replayed, direct] : results)
    EXPECT_LT(error_between(replayed, direct.cpu()), 2e-3);
  EXPECT_THAT(error_of([&] { graphs.run({at::zeros({1, 3}, at::kLong)}); }),
              HasSubstr("inputs on a GPU"));
}

}  // namespace
}  // namespace torchsmash::testing
