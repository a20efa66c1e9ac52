// Small language models on a GPU, from calibration to decoding.
#include "tests/cuda/on_gpu.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/torchsmash.h"

namespace torchsmash::testing {
namespace {

using at::Tensor;

std::shared_ptr<hub::CausalLm> random_network(const std::string& type) {
  const nlohmann::json config = {{"model_type", type},       {"vocab_size", 96},
                                 {"hidden_size", 64},        {"n_embd", 64},
                                 {"intermediate_size", 96},  {"n_inner", 96},
                                 {"num_attention_heads", 4}, {"n_head", 4},
                                 {"num_hidden_layers", 2},   {"n_layer", 2},
                                 {"num_key_value_heads", 2}, {"head_dim", 16},
                                 {"sliding_window", 6},      {"sliding_window_pattern", 2}};
  auto network = hub::build_network(hub::Settings(config));
  for (const Tensor& parameter : network->parameters()) {
    const Tensor noise = at::randn(parameter.sizes());
    parameter.set_data(parameter.dim() == 1 ? 1 + 0.1 * noise : 0.1 * noise);
  }
  network->eval();
  return network;
}

TEST_F(OnGpu, DecodingByGraphGivesTheLogitsOfOnePass) {
  for (const char* type : {"llama", "gpt2", "gemma3_text"}) {
    const auto network = random_network(type);
    const Tensor ids = at::randint(96, {2, 260}, at::kLong);
    const Tensor expected = network->forward(ids);
    network->to(gpu);
    on_second_stream([&](c10::Stream) {
      const Autoregressive::Step step = network->start_sequence();
      Autoregressive::Step copy;
      int64_t length = 0;
      // The cache has room for 256 tokens, and then grows.
      for (const int64_t count : {5, 1, 1, 247, 1, 1, 1, 1, 1}) {
        if (length == 7) copy = step;
        const Tensor logits = step(ids.narrow(1, length, count));
        length += count;
        EXPECT_LT(error_between(logits, expected.select(1, length - 1)), 1e-4) << type << length;
      }
      EXPECT_LT(error_between(copy(ids.narrow(1, 7, 1)), expected.select(1, 7)), 1e-4) << type;
      EXPECT_THAT(error_of([&] { step(at::full({2, 1}, 96, at::kLong)); }),
                  ::testing::HasSubstr("the vocabulary has 96"));
    });
  }
}

TEST_F(OnGpu, ACalibratedLlamaDecodesOnItsPackedWeights) {
  const auto network = random_network("llama");
  const Tensor ids = at::randint(96, {4, 16}, at::kLong);
  network->to(gpu, at::kHalf);
  const SmashedModel smashed = smash(
      network,
      SmashConfig().add("hadamard").add("gptq:bits=5").add_data(DataModule::from_tensors(ids)));
  const Autoregressive::Step step = network->start_sequence();
  const int64_t fallbacks = smashed.report().dense_fallbacks();
  step(ids.slice(1, 0, 14));
  step(ids.narrow(1, 14, 1));
#ifdef SIMULATED_GPU
  take_gpu_log();
#endif
  const Tensor logits = step(ids.narrow(1, 15, 1));
#ifdef SIMULATED_GPU
  const GpuLog log = take_gpu_log();
  EXPECT_EQ(log.captures, 0);
  EXPECT_LE(log.transforms, 2 * 4 + 1);  // Seven products in each block, and the head.
#endif
  EXPECT_EQ(smashed.report().dense_fallbacks(), fallbacks);
  EXPECT_EQ(smashed.report()["model.layers.0.mlp.up_proj.weight"].kernel, "cuda/mma_w5");
  unpack(*network);
  network->to(at::kCPU, at::kFloat);
  EXPECT_LT(error_between(logits, network->forward(ids).select(1, -1)), 0.01);
}

}  // namespace
}  // namespace torchsmash::testing
