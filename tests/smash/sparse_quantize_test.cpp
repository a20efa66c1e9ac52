// tests/oracle/test_sparsifiers.py compares the values with torch.ao's.
#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using SparseQuantize = Seeded;

constexpr DataNormOptions kEightyPercent = {.sparsity_level = 0.8, .sparse_block_shape = {1, 1}};

struct Recommender : nn::Module {
  nn::Embedding narrow = register_module("narrow", nn::Embedding(100, 3));
  nn::EmbeddingBag bag = register_module("bag", nn::EmbeddingBag(200, 32));
  nn::Sequential more = register_module("more", nn::Sequential(nn::Embedding(150, 16)));
  nn::Linear linear = register_module("linear", nn::Linear(32, 32));
};

TEST_F(SparseQuantize, ZerosAreExactInBothOrdersAndAfterAFile) {
  const TemporaryFolder folder;
  for (const bool sparsify_first : {true, false}) {
    for (const int bits : {8, 4}) {
      Recommender net;
      net.bag->weight.detach().add_(5);  // So zero lies outside each row's range.
      const Tensor before = net.bag->weight.detach().clone();
      const SmashReport report =
          post_training_sparse_quantize(net, DataNormSparsifier(kEightyPercent),
                                        {.sparsify_first = sparsify_first, .bits = bits});
      EXPECT_EQ(report.sparsity(), 0.8);
      EXPECT_EQ(report["bag.weight"].format, fmt::format("int{}-g32-offset-f32+bitmask", bits));
      EXPECT_EQ(report["linear.weight"].skipped, "not an embedding table");
      EXPECT_EQ(payload_of(net.linear->weight), nullptr);

      save(net, folder / "net");
      Recommender loaded;
      load(loaded, folder / "net");
      for (const Tensor& table :
           {loaded.narrow->weight, loaded.bag->weight, loaded.more->parameters()[0]}) {
        EXPECT_TRUE(is_packed(table));
        EXPECT_EQ(zeros_of(table), table.numel() * 8 / 10);
      }
      const Tensor values = dense(loaded.bag->weight);
      EXPECT_TRUE(close(values, before * values.ne(0), 0.501 / ((1 << bits) - 1)));
      const Tensor ids = at::randint(200, {4, 5});
      EXPECT_TRUE(close(loaded.bag(ids), values.index({ids}).mean(1)));
    }
  }
}

TEST_F(SparseQuantize, TakesASelectionAndATablesOwnConfig) {
  Recommender net;
  DataNormSparsifier sparsifier(kEightyPercent);
  sparsifier.add_data("bag.weight", net.bag, {{"sparsity_level", 0.5}});
  const SmashReport report = post_training_sparse_quantize(
      net, sparsifier, {.select_embeddings = {net.bag.ptr(), net.narrow.ptr()}});
  EXPECT_EQ(zeros_of(net.narrow->weight), 240);
  EXPECT_EQ(zeros_of(net.bag->weight), 3200);
  EXPECT_EQ(report["more.0.weight"].skipped, "not in select_embeddings");
  EXPECT_FALSE(is_packed(net.more->parameters()[0]));
  EXPECT_TRUE(sparsifier.names().empty());
}

TEST_F(SparseQuantize, RefusesWhatCannotWork) {
  Recommender net;
  const auto refusal = [&](const Model& model, const SparseQuantizeOptions& options) {
    return error_of([&] { post_training_sparse_quantize(model, DataNormSparsifier(), options); });
  };
  EXPECT_THAT(refusal(net, {.select_embeddings = {net.linear.ptr()}}),
              HasSubstr("not torch::nn::LinearImpl"));
  EXPECT_THAT(refusal(net, {.select_embeddings = {nn::Embedding(2, 2).ptr()}}),
              HasSubstr("not part of the model"));
  EXPECT_THAT(refusal(net, {.bits = 5}), HasSubstr("8 or 4"));
  EXPECT_THAT(refusal(net.linear, {}), HasSubstr("no Embedding"));
  net.register_module("head", nn::Linear(32, 200))->weight.set_data(net.bag->weight);
  EXPECT_THAT(refusal(net, {.select_embeddings = {net.bag.ptr()}}), HasSubstr("tied to a layer"));
  net.more->parameters()[0].detach()[3][3] = NAN;
  EXPECT_THAT(refusal(net, {}), HasSubstr("'more.0.weight' holds NaN"));
  EXPECT_TRUE(std::ranges::none_of(net.parameters(), is_packed));
}

}  // namespace
}  // namespace torchsmash::testing
