// Each fast path must give what LibTorch gives on the dequantized weights.
#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using Layers = Seeded;
using Forward = std::function<Tensor()>;

void expect_fused(const std::vector<Tensor>& parameters, const Forward& forward,
                  int64_t output_axis = 0) {
  std::vector<Tensor> weights;
  for (const Tensor& parameter : parameters) {
    if (parameter.dim() < 2) continue;
    pack_at(parameter, 4, output_axis);
    weights.push_back(parameter);
  }
  const Tensor with_gradients = forward();
  const at::NoGradGuard no_grad;
  const Tensor actual = forward();
  for (const Tensor& weight : weights) {
    EXPECT_GT(calls_of(weight).fused, 0) << weight.sizes();
    EXPECT_EQ(calls_of(weight).dense, 0) << weight.sizes();
    unpack(weight);
  }
  const Tensor expected = forward();
  EXPECT_TRUE(close(actual, expected));
  EXPECT_TRUE(close(with_gradients, expected));
  EXPECT_TRUE(actual.is_contiguous() || !expected.is_contiguous());
}

TEST_F(Layers, LinearAtAnyRankAndRowCount) {
  for (const bool bias : {false, true}) {
    for (const auto& shape :
         std::vector<std::vector<int64_t>>{{45}, {1, 45}, {3, 2, 45}, {300, 45}}) {
      nn::Linear layer(nn::LinearOptions(45, 70).bias(bias));
      const Tensor x = at::randn(shape);
      expect_fused(layer->parameters(), [&] { return layer(x); });
      expect_fused(layer->parameters(), [&] { return at::linear(x, layer->weight, layer->bias); });
    }
  }
}

TEST_F(Layers, EveryFormOfProduct) {
  const Tensor w = at::randn({70, 45});
  const Tensor x = at::randn({45, 6}).t();
  const Tensor matrix_bias = at::randn({6, 70});
  for (const Forward& forward : std::vector<Forward>{
           [&] { return x.mm(w.t()); },
           [&] { return x.matmul(w.transpose(-1, 0)); },
           [&] { return w.mm(x.t()); },
           [&] { return w.mv(x[0]); },
           [&] { return w.matmul(x.view({2, 3, 45}).mT()); },
           [&] { return at::addmm(matrix_bias, x, w.t()); },
           [&] { return at::addmm(matrix_bias[0], x, w.t(), 0.5, 2); },
           [&] { return at::linear(x, w.slice(0, 5, 41)); },
           [&] { return x.mm(w.chunk(3)[2].t()); },
           [&] { return x.mm(w.t().split_with_sizes({33, 37}, 1)[1].narrow(1, 1, 35)); },
       }) {
    expect_fused({w}, forward);
  }
}

TEST_F(Layers, AWeightStoredAsInByOut) {
  const Tensor w = at::randn({32, 96});
  const Tensor x = at::randn({5, 32});
  const Tensor bias = at::randn({96});
  expect_fused({w}, [&] { return at::addmm(bias, x, w); }, 1);
}

TEST_F(Layers, TheOtherAxisFallsBackAndIsCounted) {
  const Tensor w = at::randn({16, 16});
  const Tensor values = pack_at(w, 4);
  const Tensor x = at::randn({2, 16});
  EXPECT_TRUE(close(x.mm(w), x.mm(values)));
  EXPECT_EQ(calls_of(w).dense, 1);
}

TEST_F(Layers, WrongInputsGetLibTorchsErrorsAndEmptyOnesWork) {
  nn::Linear layer(8, 4);
  pack_at(layer->weight, 4);
  EXPECT_THROW(layer(at::ones({2, 9})), c10::Error);
  EXPECT_THROW(layer(at::ones({2, 8}, at::kDouble)), c10::Error);
  EXPECT_EQ(layer(at::ones({0, 8})).sizes(), at::IntArrayRef({0, 4}));
}

TEST_F(Layers, Embeddings) {
  nn::Embedding table(50, 37);
  const Tensor ids = at::randint(50, {3, 4});
  expect_fused(table->parameters(), [&] { return table(ids); });
  expect_fused(table->parameters(), [&] { return table(ids.t().to(at::kInt)); });
  expect_fused(table->parameters(), [&] { return table->weight.index_select(0, ids[0]); });
  pack_at(table->weight, 4);
  EXPECT_THROW(table(at::full({1}, 50)), c10::IndexError);
  EXPECT_THROW(table(at::full({1}, -1)), c10::IndexError);
}

TEST_F(Layers, EmbeddingBags) {
  const Tensor ids = at::tensor({7, 3, 7, 49, 0, 3}, at::kLong);
  const Tensor offsets = at::tensor({0, 2, 2, 5}, at::kLong);
  for (const nn::EmbeddingBagMode mode :
       std::vector<nn::EmbeddingBagMode>{torch::kSum, torch::kMean, torch::kMax}) {
    for (const std::optional<int64_t> padding :
         std::vector<std::optional<int64_t>>{{}, 7, 20, -1}) {
      nn::EmbeddingBag bag(nn::EmbeddingBagOptions(50, 37).mode(mode).padding_idx(padding));
      expect_fused(bag->parameters(), [&] { return bag(ids, offsets); });
    }
  }
}

TEST_F(Layers, EmbeddingBagsWithWeightsAndALastOffset) {
  const Tensor ids = at::randint(50, {3000}, at::kInt);
  const Tensor offsets = at::tensor({0, 2, 2, 900, 3000}, at::kInt);
  const Tensor weights = at::randn({3000});
  nn::EmbeddingBag bag(nn::EmbeddingBagOptions(50, 37).mode(torch::kSum).include_last_offset(true));
  expect_fused(bag->parameters(), [&] { return bag(ids, offsets, weights); });
  const Tensor values = pack_at(bag->weight, 4);
  bag(ids, offsets, weights.requires_grad_()).sum().backward();
  EXPECT_TRUE(close(weights.grad(), values.sum(1).index_select(0, ids)));
  EXPECT_THROW(bag(ids + 1, offsets), c10::IndexError);
  EXPECT_THROW(bag(ids, offsets + 1), c10::Error);
}

TEST_F(Layers, Convolutions) {
  const Tensor image = at::randn({2, 3, 11, 9});
  for (const auto& options :
       {nn::Conv2dOptions(3, 8, 3), nn::Conv2dOptions(3, 8, 1).bias(false),
        nn::Conv2dOptions(3, 40, {3, 2}).stride({2, 1}).padding({1, 2}).dilation({1, 3}),
        nn::Conv2dOptions(3, 8, 3).padding(torch::kSame)}) {
    nn::Conv2d conv(options);
    expect_fused(conv->parameters(), [&] { return conv(image); });
    expect_fused(conv->parameters(), [&] { return conv(image[0]); });
  }
  nn::Conv1d line(nn::Conv1dOptions(11, 5, 4).stride(2));
  expect_fused(line->parameters(), [&] { return line(image[0]); });
  const Tensor large = at::randn({2, 3, 300, 200});  // Its patches are taken in several parts.
  nn::Conv2d wide(3, 2, 7);
  expect_fused(wide->parameters(), [&] { return wide(large); });
  nn::Conv3d volume(2, 4, 2);
  expect_fused(volume->parameters(), [&] { return volume(image.unsqueeze(0)); });
  const Tensor w = at::randn({4, 3, 3, 3});
  expect_fused({w}, [&] {
    return at::_convolution(image, w, {}, 1, {1, 1}, 1, false, {0, 0}, 1, false, false, true, true);
  });
}

TEST_F(Layers, AChannelsLastConvolutionStaysChannelsLast) {
  const Tensor w = at::randn({8, 4, 3, 3}).contiguous(at::MemoryFormat::ChannelsLast);
  const Tensor image = at::randn({1, 4, 6, 6});
  const Tensor values = pack_at(w, 8);
  EXPECT_TRUE(w.is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(at::conv2d(image, w).is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(close(at::conv2d(image, w), at::conv2d(image, values)));
}

TEST_F(Layers, Attention) {
  const Tensor x = at::randn({5, 2, 16});
  const Tensor memory = at::randn({7, 2, 16});
  nn::MultiheadAttention attention(16, 2);
  expect_fused(attention->parameters(), [&] { return std::get<0>(attention(x, x, x)); });
  expect_fused(attention->parameters(), [&] { return std::get<0>(attention(x, memory, memory)); });
  expect_fused(attention->parameters(),
               [&] { return std::get<0>(attention(x, memory, memory * 2)); });
  nn::TransformerEncoderLayer layer(nn::TransformerEncoderLayerOptions(16, 2).dim_feedforward(32));
  layer->eval();
  expect_fused(layer->parameters(), [&] { return layer(x); });
}

TEST_F(Layers, RecurrentNetworks) {
  const Tensor x = at::randn({5, 3, 8});
  for (const auto& options :
       {nn::LSTMOptions(8, 8), nn::LSTMOptions(8, 12).proj_size(6),
        nn::LSTMOptions(8, 12).num_layers(2).bidirectional(true).batch_first(true)}) {
    nn::LSTM lstm(options);
    expect_fused(lstm->parameters(), [&] {
      const auto [output, state] = lstm(x);
      return at::cat(
          {output.flatten(), std::get<0>(state).flatten(), std::get<1>(state).flatten()});
    });
  }
  nn::RNN relu(nn::RNNOptions(8, 12).nonlinearity(torch::kReLU).bias(false));
  expect_fused(relu->parameters(), [&] { return std::get<1>(relu(x)); });
  nn::GRU gru(nn::GRUOptions(8, 12).num_layers(2).bidirectional(true).batch_first(true));
  expect_fused(gru->parameters(), [&] { return std::get<0>(gru(x)); });
  nn::RNN rnn(8, 12);
  expect_fused(rnn->parameters(), [&] { return std::get<0>(rnn(x)); });
  nn::LSTMCell cell(8, 12);
  expect_fused(cell->parameters(), [&] { return std::get<0>(cell(x[0])); });
  nn::GRUCell gru_cell(8, 12);
  expect_fused(gru_cell->parameters(), [&] { return gru_cell(x[0]); });
}

}  // namespace
}  // namespace torchsmash::testing
