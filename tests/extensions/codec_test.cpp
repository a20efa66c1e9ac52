// A codec that is registered from outside the library: FP4 E2M1, which has no part of its own.
#include "torchsmash/weights/format/codec.h"

#include <fmt/ranges.h>
#include <torch/csrc/jit/serialization/import.h>

#include "tests/support/tensors.h"
#include "torchsmash/base/files.h"
#include "torchsmash/hub.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/weights/format/bitmask.h"

namespace torchsmash::testing {
namespace {

constexpr std::array kE2m1 = {-6.F, -4.F, -3.F, -2.F, -1.5F, -1.F, -0.5F, -0.F,
                              0.F,  0.5F, 1.F,  1.5F, 2.F,   3.F,  4.F,   6.F};

Tensor e2m1_levels(const CompressedWeight& /*weight*/) { return at::tensor(at::ArrayRef(kE2m1)); }

Codec e2m1_codec() {
  return {
      .name = "e2m1",
      .levels = kernels::Levels::kTable,
      .table = e2m1_levels,
      .format = [](const CompressedWeight&, const std::string& group) { return "fp4" + group; },
      .decode =
          [](const CompressedWeight& rows, const Tensor& codes) {
            codes.copy_(e2m1_levels(rows).take(codes.to(at::kLong)) * by_column(rows, rows.scales));
          },
      .emit =
          [](const CompressedWeight&, DecoderSource& source) {
            source.line("w = torch.tensor([{:.1f}]).take(w.long())", fmt::join(kE2m1, ", "));
            source.apply_by_group("mul_", "scales");
          }};
}

/// With a scale of 1/8, so that the levels are multiples of 1/16.
Tensor nearest_codes(const Tensor& matrix) {
  return (8 * matrix.unsqueeze(2) - e2m1_levels({})).abs().argmin(2);
}

void quantize_to_e2m1(WeightWork& work, OptionValues /*options*/) {
  const Tensor matrix = work.matrix();
  work.weight = {.shape = matrix.sizes().vec(),
                 .axes = {0, 1},
                 .values = pack_rows(nearest_codes(matrix).to(at::kByte), 4),
                 .bits = 4,
                 .group_size = 32,
                 .scales = at::full({matrix.size(0), matrix.size(1) / 32}, 0.125, at::kHalf),
                 .activations = Activations::kFloat,
                 .codec = "e2m1"};
}

class OwnCodec : public Seeded {
 protected:
  // NOLINTNEXTLINE(readability-identifier-naming): GoogleTest calls it by this name.
  static void SetUpTestSuite() {
    register_codec(e2m1_codec());
    register_algorithm({.name = "fp4", .stage = Stage::kQuantize, .apply = quantize_to_e2m1});
  }

  TemporaryFolder folder;
  std::filesystem::path file = folder / "model";
  SmashConfig config = SmashConfig().add("fp4");
  Tensor weight = 0.3 * at::randn({32, 64});
  Tensor x = at::randn({3, 64});
  Tensor expected = at::linear(x, e2m1_levels({}).take(nearest_codes(weight)) / 8);
};

TEST_F(OwnCodec, RunsOnTheKernelsAndSurvivesAFile) {
  nn::Linear net(nn::LinearOptions(64, 32).bias(false));
  net->weight.set_data(weight);
  const SmashedModel smashed = smash(net, config);
  EXPECT_TRUE(close(net(x), expected));
  EXPECT_EQ(smashed.report()["weight"].format, "fp4-g32");
  EXPECT_EQ(smashed.report().dense_fallbacks(), 0);

  smashed.save(file);
  nn::Linear loaded(nn::LinearOptions(64, 32).bias(false));
  load(*loaded, file);
  EXPECT_TRUE(close(loaded(x), expected));

  std::string bytes = read_file(file);
  write_file(file, bytes.replace(bytes.find("e2m1"), 4, "e3m0"));
  EXPECT_THAT(error_of([&] { load(*loaded, file); }), HasSubstr("has the codec \"e3m0\""));
}

TEST_F(OwnCodec, DecodesInStockTorchScript) {
  torch::jit::Module net("Net");
  net.register_parameter("weight", weight, /*is_buffer=*/false);
  net.define("def forward(self, x):\n  return torch.linear(x, self.weight)\n");
  smash(net, config).save(file);
  EXPECT_TRUE(close(torch::jit::load(file).forward({x}).toTensor(), expected));
  EXPECT_TRUE(close(load_torchscript(file).forward({x}).toTensor(), expected));
}

TEST_F(OwnCodec, IsRefusedByNameWhereAnExporterDoesNotKnowIt) {
  const nlohmann::json settings = {{"model_type", "llama"},    {"vocab_size", 96},
                                   {"hidden_size", 64},        {"intermediate_size", 96},
                                   {"num_attention_heads", 4}, {"num_hidden_layers", 1}};
  const auto network = hub::build_network(hub::Settings(settings));
  for (const Tensor& parameter : network->parameters())
    parameter.set_data(at::randn(parameter.sizes()));
  Model model(network);
  model.attach("config.json", settings.dump());
  model.attach("tokenizer.json", "{}");
  smash(model, config).save(file);
  for (const auto format : {hub::ExportFormat::kGguf, hub::ExportFormat::kCompressedTensors}) {
    EXPECT_THAT(error_of([&] { hub::export_language_model(file, folder / "out", format); }),
                HasSubstr("the codec \"e2m1\""));
  }
}

}  // namespace
}  // namespace torchsmash::testing
