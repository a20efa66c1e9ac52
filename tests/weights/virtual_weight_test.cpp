#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <thread>

#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using Mask = Seeded;
using Packed = Seeded;
using Observed = Seeded;

Tensor random_mask(const Tensor& like) { return at::rand(like.sizes()) > 0.5; }

TEST_F(Mask, ReadsAsZeroAndTrainsOnlyTheKeptValues) {
  for (const bool adam : {false, true}) {
    nn::Linear layer(8, 4);
    const Tensor x = at::randn({3, 8});
    const Tensor stored = layer->weight.detach();
    const Tensor before = stored.clone();
    const Tensor keep = random_mask(stored);
    torch::optim::SGD sgd(layer->parameters(), 0.1);
    torch::optim::AdamW adamw(layer->parameters(), torch::optim::AdamWOptions().weight_decay(0));
    mask(layer->weight, keep);
    EXPECT_TRUE(close(layer(x), at::linear(x, before * keep, layer->bias)));
    layer(x).sum().backward();
    adam ? adamw.step() : sgd.step();
    EXPECT_TRUE(stored.ne(0).equal(keep));
    unmask(layer->weight);
    EXPECT_TRUE(stored.ne(before).equal(keep));
    EXPECT_TRUE(layer->weight.equal(stored));
  }
}

TEST_F(Mask, ASecondMaskAddsToTheFirst) {
  const Tensor weight = at::randn({4, 8});
  const Tensor a = random_mask(weight);
  const Tensor b = random_mask(weight);
  const Tensor expected = weight * a * b;
  mask(weight, a);
  mask(weight, b);
  EXPECT_TRUE(weight.equal(expected));
}

TEST_F(Mask, KeepsStridesAndOffsets) {
  const Tensor storage = at::randn({2, 4, 3, 3, 5});
  const Tensor weight = storage[1].permute({0, 3, 1, 2});
  const Tensor keep = random_mask(weight);
  const Tensor expected = weight * keep;
  const Tensor untouched = storage.clone();
  mask(weight, keep);
  EXPECT_TRUE(weight.equal(expected));
  EXPECT_TRUE(weight.is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(dense(weight).is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(storage[0].equal(untouched[0]));
  unmask(weight);
  EXPECT_TRUE(storage.equal(untouched));
}

TEST_F(Mask, SurvivesToAndClone) {
  nn::Linear layer(8, 4);
  const Tensor before = layer->weight.detach().to(at::kDouble);
  const Tensor keep = random_mask(before);
  mask(layer->weight, keep);
  layer->to(at::kDouble);
  const auto copy = std::dynamic_pointer_cast<nn::LinearImpl>(layer->clone());
  EXPECT_TRUE(copy->weight.equal(before * keep));
  unmask(copy->weight);
  EXPECT_TRUE(copy->weight.equal(before));
  EXPECT_TRUE(layer->weight.equal(before * keep));
}

TEST_F(Mask, OurSaveAndTorchSaveBakeItIn) {
  const TemporaryFolder folder;
  nn::Linear layer(8, 4);
  const Tensor before = layer->weight.detach().clone();
  const Tensor keep = random_mask(before);
  mask(layer->weight, keep);
  nn::Linear loaded(8, 4);
  save(*layer, folder / "ours");
  load(*loaded, folder / "ours");
  EXPECT_TRUE(loaded->weight.equal(before * keep));
  torch::save(layer, folder / "theirs");
  torch::load(loaded, folder / "theirs");
  EXPECT_TRUE(loaded->weight.equal(before * keep));
}

TEST_F(Mask, WritesReachTheHiddenValuesAndSetDataKeepsIt) {
  const Tensor weight = at::randn({4, 8});
  const Tensor before = weight.clone();
  const Tensor keep = random_mask(weight);
  mask(weight, keep);
  weight.mul_(2);
  EXPECT_TRUE(stored_values(weight).equal(2 * before * keep));
  EXPECT_TRUE(unmasked_values(weight).equal(2 * before));
  weight.set_data(3 * before);
  EXPECT_TRUE(weight.equal(3 * before * keep));
  unmask(weight);
  EXPECT_TRUE(weight.equal(3 * before));
}

TEST_F(Mask, RefusesAWrongShapeAndAPackedWeight) {
  const Tensor weight = at::randn({4, 8});
  EXPECT_THAT(error_of([&] { mask(weight, at::ones({8})); }),
              AllOf(HasSubstr("[8]"), HasSubstr("[4, 8]")));
  pack_at(weight, 4);
  EXPECT_THAT(error_of([&] { mask(weight, at::ones({4, 8})); }), HasSubstr("before packing"));
}

TEST_F(Mask, AWriteThroughAViewThrows) {
  const Tensor masked = at::randn({4, 8});
  const Tensor packed = at::randn({4, 8});
  mask(masked, random_mask(masked));
  pack_at(packed, 4);
  for (const Tensor& weight : {masked, packed}) {
    for (Tensor view : {weight[0], weight.t(), weight.view(-1), weight.chunk(2)[1],
                        weight.unbind()[1], weight.t()[1].slice(0, 1)}) {
      EXPECT_THAT(error_of([&] { view.zero_(); }), HasSubstr("view"));
      EXPECT_THAT(error_of([&] { at::neg_out(view, at::ones(view.sizes())); }), HasSubstr("view"));
    }
  }
  EXPECT_THAT(error_of([&] { packed.zero_(); }), HasSubstr("read-only"));
  EXPECT_THAT(error_of([&] { packed.data().mul_(2); }), HasSubstr("read-only"));
}

TEST_F(Packed, FreesTheStorageAndTheGradient) {
  nn::Linear layer(8, 4);
  layer(at::ones({1, 8})).sum().backward();
  const auto storage = layer->weight.storage().getWeakStorageImpl();
  pack_at(layer->weight, 4);
  EXPECT_TRUE(storage.expired());
  EXPECT_FALSE(layer->weight.requires_grad());
  EXPECT_FALSE(layer->weight.grad().defined());
}

TEST_F(Packed, AnyOtherOpReadsTheValuesAndIsCounted) {
  const Tensor weight = at::randn({6, 8});
  const Tensor values = pack_at(weight, 4);
  EXPECT_TRUE((weight + 1).equal(values + 1));
  EXPECT_TRUE(at::cat({weight, values}).equal(at::cat({values, values})));
  EXPECT_TRUE(
      weight.t().slice(1, -4, 99).slice(0, 2, 5).equal(values.t().slice(1, 2).slice(0, 2, 5)));
  EXPECT_EQ(calls_of(weight).dense, 3);
  EXPECT_EQ(calls_of(weight).fused, 0);
}

TEST_F(Packed, UnpacksToTheSameParts) {
  for (const Grid grid : {Grid::kSymmetric, Grid::kZeroPoint}) {
    for (int bits = 2; bits <= 8; ++bits) {
      CompressedWeight weight =
          quantize_to_nearest(at::randn({37, 5, 9}), {1, 2, 0}, {grid, bits, 20});
      if (grid == Grid::kSymmetric && bits % 2 == 0) weight.offsets = at::randn_like(weight.scales);
      const CompressedWeight again = PackedWeight(weight).unpack();
      EXPECT_EQ(again.format(), weight.format());
      EXPECT_TRUE(again.values.equal(weight.values) && again.scales.equal(weight.scales));
      EXPECT_TRUE(again.dequantize().equal(weight.dequantize()));
      const Tensor tensor = at::empty({37, 5, 9});
      pack(tensor, weight);
      EXPECT_TRUE(tensor.equal(weight.dequantize()));
    }
  }
}

TEST_F(Packed, ALargeWeightDequantizesAsTheKernelsReadIt) {
  const Tensor values = at::randn({1100, 1000});
  for (const Grid grid : {Grid::kSymmetric, Grid::kZeroPoint, Grid::kNf4}) {
    CompressedWeight weight = quantize_to_nearest(values, {0, 1}, {.grid = grid});
    if (grid == Grid::kSymmetric) weight.offsets = at::randn_like(weight.scales);
    EXPECT_TRUE(close(weight.dequantize(), PackedWeight(weight).dequantize()));
  }
}

TEST_F(Packed, CodesAreReadFromTheLowestBit) {
  const CompressedWeight weight = {.shape = {1, 3},
                                   .axes = {0, 1},
                                   .values = at::tensor({0xD1, 0x01}).to(at::kByte).view({1, 2}),
                                   .bits = 3,
                                   .group_size = 3,
                                   .scales = at::ones({1, 1})};
  EXPECT_TRUE(weight.dequantize().equal(at::tensor({1.0F, 2.0F, 7.0F}).view({1, 3}) - 4));
}

TEST_F(Packed, SurvivesToAndClone) {
  nn::Linear layer(8, 4);
  const Tensor values = pack_at(layer->weight, 8);
  layer->to(at::kCPU);
  for (const at::ScalarType type : {at::kDouble, at::kBFloat16, at::kHalf}) {
    layer->to(type);
    const auto copy = std::dynamic_pointer_cast<nn::LinearImpl>(layer->clone());
    const Tensor x = at::randn({2, 8}).to(type);
    EXPECT_TRUE(is_packed(layer->weight) && is_packed(copy->weight));
    EXPECT_TRUE(close(copy->forward(x), at::linear(x, values.to(type), layer->bias), 0.02));
  }
  EXPECT_EQ(calls_of(layer->weight).dense, 0);
  EXPECT_THAT(error_of([&] { layer->to(at::kMeta); }), HasSubstr("torchsmash::unpack"));
}

TEST_F(Packed, PassesGradientsWithoutKeepingADenseCopy) {
  nn::Linear layer(40, 24);
  const Tensor values = pack_at(layer->weight, 4);
  const Tensor x = at::randn({3, 40}).requires_grad_();
  const Tensor upstream = at::randn({3, 24});
  const Tensor y = layer(x);
  EXPECT_EQ(calls_of(layer->weight).dense, 0);
  y.backward(upstream);
  EXPECT_TRUE(close(x.grad(), upstream.mm(values)));
  EXPECT_TRUE(close(layer->bias.grad(), upstream.sum(0)));
}

TEST_F(Packed, LibTorchsOwnSavingThrowsAndKeepsTheEarlierFile) {
  const TemporaryFolder folder;
  const std::string plain = folder / "plain.pt";
  const std::string scripted = folder / "scripted.pt";
  nn::Linear layer(8, 4);
  torch::jit::Module script("M");
  script.register_attribute("weights", c10::ListType::ofTensors(),
                            c10::List<Tensor>({layer->weight}));
  script.define("def forward(self):\n  return self.weights\n");
  const Tensor before = layer->weight.detach().clone();
  torch::save(layer, plain);
  script.save(scripted);

  pack_at(layer->weight, 4);
  std::ostringstream out;
  const auto refuses = ::testing::ThrowsMessage<c10::Error>(HasSubstr("torchsmash::save"));
  EXPECT_THAT([&] { torch::save(layer, out); }, refuses);
  EXPECT_THAT([&] { torch::save(layer, plain); }, refuses);
  EXPECT_THAT([&] { torch::save(layer->weight, plain); }, refuses);
  EXPECT_THAT([&] { script.save(scripted); }, refuses);

  nn::Linear loaded(8, 4);
  torch::load(loaded, plain);
  EXPECT_TRUE(loaded->weight.equal(before));
  EXPECT_TRUE(load_torchscript(scripted).attr("weights").toTensorVector().at(0).equal(before));
}

TEST_F(Packed, FourThreadsCallForwardAtOnce) {
  const auto net = std::make_shared<Net>(2048);
  const SmashedModel smashed = smash(net, SmashConfig().add("rtn"));
  constexpr int kCalls = 50;
  std::vector<std::jthread> threads;
  std::vector<std::pair<Tensor, Tensor>> cases;
  for (const int64_t rows : {1, 3, 17, 200}) {
    const Tensor x = at::randn({rows, 40});
    cases.emplace_back(x, net->forward(x));
  }
  threads.reserve(cases.size());
  for (const auto& [x, expected] : cases) {
    threads.emplace_back([&net, input = x, output = expected] {
      for (int i = 0; i < kCalls; ++i) EXPECT_TRUE(net->forward(input).equal(output));
    });
  }
  threads.clear();
  EXPECT_EQ(smashed.report()["first.weight"].fused_calls, 4 * (kCalls + 1));
}

TEST_F(Observed, SeesTheInputAndTheAxisOfAMaskedOrPackedWeight) {
  const Tensor weight = at::randn({6, 8});
  const Tensor keep = random_mask(weight);
  const Tensor x = at::randn({2, 6});
  Tensor expected = x.mm(weight * keep);
  mask(weight, keep);
  for (const bool packed : {false, true}) {
    if (packed) expected = x.mm(pack_at(weight, 8, 1));
    std::vector<WeightUse> uses;
    int outer_uses = 0;
    {
      const ScopedObserver outer(weight, [&](const WeightUse&) { ++outer_uses; });
      const ScopedObserver inner(weight, [&](const WeightUse& use) { uses.push_back(use); });
      EXPECT_TRUE(close(x.matmul(weight), expected));
    }
    EXPECT_TRUE(close(x.matmul(weight), expected));
    ASSERT_EQ(uses.size(), 1U);
    EXPECT_EQ(outer_uses, 1);
    EXPECT_EQ(uses[0].output_axis, 1);
    EXPECT_TRUE(uses[0].input.is_same(x));
  }
  EXPECT_TRUE(dense(weight).masked_select(~keep).eq(0).all().item<bool>());
}

TEST_F(Observed, LeavesAnOrdinaryTensorAfterAnException) {
  nn::Linear layer(8, 4);
  const void* data = layer->weight.const_data_ptr();
  const auto observe = [&] {
    const ScopedObserver observer(layer->weight,
                                  [](const WeightUse&) { throw std::range_error(""); });
    layer(at::ones({1, 8}));
  };
  EXPECT_THROW(observe(), std::range_error);
  EXPECT_EQ(payload_of(layer->weight), nullptr);
  EXPECT_EQ(layer->weight.const_data_ptr(), data);
  EXPECT_TRUE(layer->weight.requires_grad());
}

}  // namespace
}  // namespace torchsmash::testing
