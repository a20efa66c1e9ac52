// tests/oracle/test_sparsifiers.py compares the masks with torch.ao's.
#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using nlohmann::json;
using DataNorm = Seeded;

Tensor mask_of(const Tensor& data, const DataNormOptions& options) {
  DataNormSparsifier sparsifier(options, {{"data", data}});
  sparsifier.step();
  return sparsifier.get_mask("data");
}

TEST_F(DataNorm, ReachesEachLevelAndClampsTheImpossibleOnes) {
  const Tensor data = at::randn({4, 8});
  for (const Norm norm : {Norm::kL1, Norm::kL2}) {
    for (const double level : {-1.0, -0.25, 0.0, 0.5, 1.0, 2.0}) {
      for (const std::array<int64_t, 2> block :
           {std::array<int64_t, 2>{1, 1}, {1, 4}, {2, 2}, {4, 1}}) {
        for (int64_t zeros = 0; zeros <= block[0] * block[1]; ++zeros) {
          const int64_t blocks =
              std::llrint(std::clamp(level, 0.0, 1.0) * 32) / (block[0] * block[1]);
          EXPECT_EQ(zeros_of(mask_of(data, {level, block, zeros, norm})), blocks * zeros);
        }
      }
    }
  }
}

TEST_F(DataNorm, TwoOfFourKeepsTheLargerHalfOfEachRun) {
  const Tensor data = at::randn({4, 8});
  const Tensor runs = data.abs().view({-1, 4});
  const Tensor expected = runs > std::get<0>(runs.kthvalue(2, 1, /*keepdim=*/true));
  for (const Norm norm : {Norm::kL1, Norm::kL2}) {
    EXPECT_TRUE(mask_of(data, {1, {1, 4}, 2, norm}).equal(expected.view({4, 8})));
  }
}

TEST_F(DataNorm, TheNormsRankBlocksDifferently) {
  const Tensor data = at::tensor({3.0, 0.0, 2.0, -2.0});
  EXPECT_FALSE(mask_of(data, {0.5, {1, 2}, {}, Norm::kL1})[0].item<bool>());
  EXPECT_TRUE(mask_of(data, {0.5, {1, 2}, {}, Norm::kL2})[0].item<bool>());
}

TEST_F(DataNorm, MasksAreRebuiltAndDoNotPileUp) {
  DataNormSparsifier sparsifier;
  for (int i = 0; i < 100; ++i) {
    sparsifier.add_data("data", at::randn({20, 20}));
    sparsifier.step();
    ASSERT_EQ(zeros_of(sparsifier.get_mask("data")), 200);
  }
}

TEST_F(DataNorm, AMaskHasTheShapeOfAnyData) {
  for (const std::vector<int64_t>& shape : std::vector<std::vector<int64_t>>{
           {8}, {8, 1}, {2, 4, 1, 1}, {2, 4, 3, 3}, {1, 1}, {}, {0, 4}}) {
    const Tensor data = at::randn(shape, at::kBFloat16);
    const Tensor mask = mask_of(data, {});
    EXPECT_EQ(mask.sizes(), data.sizes());
    EXPECT_EQ(zeros_of(mask), data.numel() / 2);
  }
}

TEST_F(DataNorm, TiesShareTheLossExactly) {
  const Tensor mask = mask_of(at::ones({100, 100}), {0.5, {1, 1}});
  EXPECT_EQ(zeros_of(mask), 5000);
  for (const int64_t axis : {0, 1})
    EXPECT_LT((mask.sum(axis) - 50).abs().max().item<int64_t>(), 20);
}

TEST_F(DataNorm, ZerosPerBlockFollowsAnItemsOwnBlock) {
  DataNormSparsifier sparsifier;
  sparsifier.add_data("data", at::randn({4, 4}), {{"sparse_block_shape", {1, 1}}});
  sparsifier.step();
  EXPECT_EQ(zeros_of(sparsifier.get_mask("data")), 8);
}

TEST_F(DataNorm, RefusesWhatCannotWork) {
  DataNormSparsifier sparsifier;
  const auto refusal = [&](const json& config) {
    return error_of([&] { sparsifier.add_data("data", at::ones({4, 4}), config); });
  };
  EXPECT_THAT(refusal({{"zeros_per_block", 5}}), HasSubstr("0 to 4 for blocks of 1 x 4, not 5"));
  EXPECT_THAT(refusal({{"zeros_per_block", -1}}), HasSubstr("not -1"));
  EXPECT_THAT(refusal({{"sparse_block_shape", {0, 4}}}), HasSubstr("two positive integers"));
  EXPECT_THAT(refusal({{"sparsity_level", NAN}}), HasSubstr("not NaN"));
  EXPECT_THAT(refusal({{"sparsity", 0.1}}), HasSubstr("did you mean \"sparsity_level\""));
  EXPECT_THAT(refusal({{"norm", "L3"}}), HasSubstr("\"L1\" or \"L2\""));
  EXPECT_THAT(error_of([] { mask_of(at::ones({4}), {.zeros_per_block = 9}); }), HasSubstr("not 9"));
  EXPECT_THAT(error_of([] { mask_of(at::full({4}, NAN), {}); }), HasSubstr("holds NaN"));
  EXPECT_TRUE(sparsifier.names().empty());
}

}  // namespace
}  // namespace torchsmash::testing
