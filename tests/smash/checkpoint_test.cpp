#include "tests/support/tensors.h"
#include "torchsmash/io/safetensors.h"

namespace torchsmash::testing {
namespace {

/// Its first two weights are streamed in several pieces.
struct Wide : nn::Module {
  nn::Conv1d conv = register_module("conv", nn::Conv1d(334, 1100, 3));
  nn::Linear large = register_module("large", nn::Linear(1001, 2300));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(8));
  nn::Linear small = register_module("small", nn::Linear(40, 8));
};

class Checkpoint : public Seeded {
 protected:
  TemporaryFolder folder;
  std::filesystem::path input = folder / "input";
  std::filesystem::path output = folder / "new" / "output";
};

TEST_F(Checkpoint, StreamingGivesWhatSmashGivesInMemory) {
  for (const auto& [earlier, quantizer] : std::vector<std::pair<const char*, const char*>>{
           {"magnitude:scope=global,sparsity=0.7", "rtn:format=q4_0"},
           {"magnitude:pattern=2:4", "rtn:codebook=iq4_nl"},
           {"random:block=3x5", "rtn:bits=3,symmetric=false"},
           {"hadamard", "hqq:bits=3"},
           {"hadamard", "rtn:codebook=trellis,bits=2"},
           {"magnitude:exclude=small", "half:include=conv"}}) {
    SCOPED_TRACE(earlier);
    const SmashConfig config = SmashConfig().add(earlier).add(quantizer);
    Wide net;
    save(net, input, {{"note", "kept"}});
    const CheckpointResult result = smash_checkpoint(input, output, config);
    const SmashReport expected = smash(net, config).report();
    Wide loaded;
    EXPECT_EQ(load(loaded, output).at("note"), "kept");
    for (const auto& parameter : net.named_parameters()) {
      EXPECT_TRUE(loaded.named_parameters()[parameter.key()].equal(parameter.value()))
          << parameter.key();
    }
    EXPECT_EQ(result.report.to_json(), inspect(output).to_json());
    EXPECT_EQ(result.report.bytes(), expected.bytes());
    EXPECT_EQ(result.sparsity, expected.sparsity());
    EXPECT_EQ(result.format, expected.format());
    EXPECT_EQ(result.tensors, 11);
    EXPECT_EQ(result.file_bytes, std::filesystem::file_size(result.path));
  }
}

TEST_F(Checkpoint, OnePieceCanWidenTheScalesOrStopAQuantizer) {
  const Tensor weight = at::randn({2100, 1024});
  weight[2099] *= 1e8;
  Safetensors{{{"w", weight}}}.write(input);
  EXPECT_EQ(smash_checkpoint(input, output).format, "int8-g32-f32");
  export_float(output, folder / "float");
  const Tensor values = SafetensorsReader(folder / "float").read("w");
  for (const int64_t row : {0, 2099}) EXPECT_TRUE(close(values[row], weight[row], 0.01));
  EXPECT_EQ(smash_checkpoint(input, output, SmashConfig().add("half").add("magnitude")).format,
            "f32");
  EXPECT_EQ(inspect(output).sparsity(), 0.5);
}

TEST_F(Checkpoint, OneOfOurFilesCanBeCompressedFurther) {
  Net net;
  mask(net.first->weight, at::rand({64, 40}) > 0.5);
  const SmashConfig later = SmashConfig().add("rtn:codebook=iq4_nl");
  const SmashedModel smashed =
      smash(net, SmashConfig().add("magnitude:include=rest.0").add("rtn:include=rest.2"));
  smashed.save(input);
  EXPECT_EQ(smash_checkpoint(input, output, later).format, "iq4_nl-g32,q4_0");
  smash(smashed, later);
  Net loaded;
  load(loaded, output);
  const Tensor x = at::randn({2, 40});
  EXPECT_TRUE(loaded.forward(x).equal(net.forward(x)));
}

TEST_F(Checkpoint, TheResultSpeaksOfWhatWasAskedFor) {
  const Tensor table = at::randn({1, 64, 64}) * (at::arange(64) > 31);
  Safetensors{{{"stem.weight", at::randn({10, 3, 3, 3})}, {"table", table}}}.write(input);
  SmashConfig config =
      SmashConfig().add("magnitude:sparsity=0.9,include=stem").add("rtn:format=q4_0");
  const CheckpointResult result = smash_checkpoint(input, output, config);
  EXPECT_EQ(result.format, "q4_0");
  EXPECT_EQ(result.sparsity, 0.9);
  EXPECT_EQ(export_float(output, folder / "float").sparsity, 0.9);
  EXPECT_TRUE(close(SafetensorsReader(folder / "float").read("table"), table, 0.13));
  EXPECT_THAT(error_of([&] { preview_checkpoint(input, config.set_strict(true)); }),
              HasSubstr("taken as [out, in]"));
}

TEST_F(Checkpoint, TheFloatExportLoadsIntoAModule) {
  const auto build = [] {
    return nn::Sequential(nn::Conv1d(8, 8, 3), nn::ConvTranspose1d(8, 5, 2), nn::BatchNorm1d(5));
  };
  const nn::Sequential net = build();
  smash(net, SmashConfig().add("magnitude").add("rtn")).save(input);
  export_float(input, output);
  const nn::Sequential loaded = build();
  load(loaded, output);
  for (const auto& parameter : loaded->named_parameters()) {
    EXPECT_FALSE(is_packed(parameter.value()));
    EXPECT_TRUE(parameter.value().equal(net->named_parameters()[parameter.key()]));
  }
}

TEST_F(Checkpoint, AFailureLeavesNothingBehind) {
  const auto refusal = [&](const std::map<std::string, Tensor>& tensors) {
    Safetensors{tensors}.write(input);
    return error_of(
        [&] { smash_checkpoint(input, output, SmashConfig().add("magnitude:scope=global")); });
  };
  write_file(output, "precious");
  EXPECT_THAT(refusal({{"w", at::full({2, 2}, NAN)}}), HasSubstr("'w' holds NaN"));
  EXPECT_THAT(refusal({{"w", at::ones({2, 2})}, {"a.bias", at::full({2}, NAN)}}),
              HasSubstr("'a.bias' holds NaN"));
  EXPECT_THAT(refusal({{"v", at::ones({9})}, {"ids", at::ones({2, 2}, at::kLong)}}),
              HasSubstr("nothing to compress"));
  EXPECT_THAT(error_of([&] { smash_checkpoint(input, input); }), HasSubstr("is an input"));
  EXPECT_THAT(error_of([&] { export_float(input, output); }), HasSubstr("plain checkpoint"));
  EXPECT_EQ(read_file(output), "precious");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(output.parent_path()), {}), 1);
}

}  // namespace
}  // namespace torchsmash::testing
