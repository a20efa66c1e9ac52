#include <torch/data/datasets.h>
#include <torch/data/transforms.h>

#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using Data = Seeded;
using ::testing::ElementsAre;

struct Squares : torch::data::datasets::Dataset<Squares> {
  torch::data::Example<> get(size_t index) override {
    const auto number = static_cast<int64_t>(index);
    return {at::full({2}, static_cast<float>(number)),
            at::scalar_tensor(number * number, at::kLong)};
  }
  std::optional<size_t> size() const override { return 5; }
};

TEST_F(Data, ReadsDatasetsWithAndWithoutTransforms) {
  namespace transforms = torch::data::transforms;
  for (const DataModule& data :
       {DataModule::from_dataset(Squares(), 3),
        DataModule::from_dataset(Squares().map(transforms::Stack<>()), 3)}) {
    ASSERT_EQ(data.size(), 2);
    EXPECT_TRUE(data.batch(1).labels.equal(at::tensor({9L, 16L})));
    EXPECT_TRUE(data.batch(1).inputs[0].equal(at::tensor({3.F, 3.F, 4.F, 4.F}).view({2, 2})));
  }
  const Tensor x = at::randn({4, 3});
  const Batch plain = DataModule::from_dataset(torch::data::datasets::TensorDataset(x)).batch(0);
  EXPECT_TRUE(plain.inputs[0].equal(x));
  EXPECT_FALSE(plain.labels.defined());
}

TEST_F(Data, CollatesByNameOrByTheUsersFunction) {
  const auto batch_of = [](const Collate& collate) {
    return DataModule::from_samples(
               2, [](int64_t i) { return Batch{{at::arange(1, 3 + i)}}; }, 2, collate)
        .batch(0);
  };
  EXPECT_TRUE(batch_of("pad").inputs[0].equal(at::tensor({1L, 2L, 0L, 1L, 2L, 3L}).view({2, 3})));
  EXPECT_TRUE(
      batch_of("pad_and_mask").inputs[1].equal(at::tensor({1L, 1L, 0L, 1L, 1L, 1L}).view({2, 3})));
  const Batch text = batch_of("text_generation_collate");
  EXPECT_TRUE(text.inputs[0].equal(at::tensor({1L, 0L, 1L, 2L}).view({2, 2})));
  EXPECT_TRUE(text.labels.equal(at::tensor({2L, kIgnoredLabel, 2L, 3L}).view({2, 2})));
  EXPECT_THAT(
      batch_of([](const std::vector<Batch>& samples) { return samples.back(); }).inputs[0].sizes(),
      ElementsAre(3));
  EXPECT_THAT(error_of([&] { batch_of("stack"); }), HasSubstr("[2] and [3] cannot share a batch"));
  EXPECT_THAT(error_of([&] { batch_of("stak"); }), HasSubstr("did you mean \"stack\""));
}

TEST_F(Data, CalibrationReadsTheValidationSetAndEvaluationTheTestSet) {
  std::array<int, 3> reads = {};
  const auto set = [&](size_t which) {
    return DataModule::from_callback(4, [&reads, which, x = at::randn({16, 40})](int64_t) {
      ++reads.at(which);
      return Batch{{x}};
    });
  };
  const DataModule data = DataModule::from_splits(set(0), set(1), set(2)).spread(2);
  EXPECT_EQ(data.train().size(), 2);
  const auto net = std::make_shared<Net>();
  smash(net, SmashConfig().add("gptq").add_data(data));
  EXPECT_THAT(reads, ElementsAre(0, ::testing::Gt(0), 0));
  reads = {};
  EvaluationAgent(Task("mse", data)).evaluate(net);
  EXPECT_THAT(reads, ElementsAre(0, 0, 2));
  EXPECT_EQ(DataModule::from_splits(set(0), {}, set(2)).for_calibration().protocol()["split"],
            "train");
}

}  // namespace
}  // namespace torchsmash::testing
