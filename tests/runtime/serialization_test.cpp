#include <ATen/CPUGeneratorImpl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/tensors.h"
#include "torchsmash/base/files.h"

namespace torchsmash::testing {
namespace {

class Serialization : public Seeded {
 protected:
  TemporaryFolder folder;
  std::filesystem::path path = folder / "model.safetensors";
};

TEST_F(Serialization, EveryFormatComesBackExactlyFromAPathOrFromMemory) {
  const Tensor x = at::randn({3, 40});
  for (const char* algorithm : {"half", "half:dtype=bf16", "rtn:format=q8_0", "rtn:codebook=nf4",
                                "rtn:codebook=iq4_nl", "rtn:bits=5,symmetric=false,group_size=12",
                                "rtn:bits=3,activations=float", "rtn:codebook=trellis"}) {
    const auto net = std::make_shared<Net>();
    net->norm->running_mean.normal_();
    const SmashedModel smashed = smash(net, SmashConfig().add(algorithm));
    smashed.save(path);
    EXPECT_EQ(inspect(path)["first.weight"].kernel, smashed.report()["first.weight"].kernel);
    EXPECT_EQ(inspect(path).bytes(), smashed.report().bytes());
    EXPECT_EQ(inspect(path).original_bytes(), smashed.report().original_bytes());

    const auto from_path = make_uninitialized<Net>();
    const Attachments attachments = load(from_path, path);
    EXPECT_TRUE(from_path->forward(x).equal(net->forward(x))) << algorithm;
    EXPECT_EQ(SmashConfig::from_json(nlohmann::json::parse(attachments.at("smash_config.json"))),
              smashed.config());

    Net from_memory;
    const std::string bytes = read_file(path);
    load(from_memory, std::as_bytes(std::span(bytes)));
    EXPECT_TRUE(from_memory.forward(x).equal(net->forward(x))) << algorithm;
    save(from_memory, path, attachments);
    EXPECT_TRUE(read_file(path) == bytes) << algorithm;
  }
}

TEST_F(Serialization, FloatValuesReplacePackedOnes) {
  Net original;
  save(original, path);
  Net target;
  smash(target);
  load(target, path);
  EXPECT_FALSE(is_packed(target.first->weight));
  EXPECT_TRUE(target.first->weight.equal(original.first->weight));
}

TEST_F(Serialization, TiedWeightsAreCompressedAndStoredOnce) {
  struct Tied : nn::Module {
    explicit Tied(bool by_member) {
      if (by_member) {
        head->weight = table->weight;
      } else {
        head->weight.set_data(table->weight);
      }
    }
    nn::Embedding table = register_module("table", nn::Embedding(256, 64));
    nn::Linear head = register_module("head", nn::Linear(nn::LinearOptions(64, 256).bias(false)));
    Tensor forward(const Tensor& ids) { return head(table(ids)); }
  };
  for (const bool by_member : {false, true}) {
    Tied net(by_member);
    const SmashedModel smashed = smash(net, SmashConfig().add("rtn"));
    smashed.save(path);
    ASSERT_EQ(smashed.report().weights.size(), 1U);
    EXPECT_THAT(inspect(path)["table.weight"].tied, ::testing::ElementsAre("head.weight"));
    EXPECT_EQ(inspect(path).bytes(), 256 * 64 * 9 / 16);

    Tied loaded(by_member);
    load(loaded, path);
    EXPECT_TRUE(loaded.forward(at::arange(5)).equal(net.forward(at::arange(5))));
    EXPECT_EQ(calls_of(loaded.table->weight).fused, 2);
    EXPECT_TRUE(std::ranges::all_of(loaded.parameters(), is_packed));
  }
}

TEST_F(Serialization, SavesTheMembersThatWereAssigned) {
  nn::Conv1d conv(8, 4, 3);
  conv->weight = at::randn({4, 8, 3});
  conv->bias = at::randn({4});
  smash(conv);
  save(conv, path);
  nn::Conv1d loaded(8, 4, 3);
  load(loaded, path);
  const Tensor x = at::randn({1, 8, 5});
  EXPECT_TRUE(is_packed(conv->weight));
  EXPECT_TRUE(close(loaded(x), conv(x)));
}

TEST_F(Serialization, AMismatchIsNamedAndChangesNothing) {
  smash(std::make_shared<Net>()).save(path);
  Net wider(65);
  EXPECT_THAT(
      error_of([&] { load(wider, path); }),
      AllOf(HasSubstr("'first.weight' has shape [64, 40]"), HasSubstr("[65, 40] in the model")));
  Net larger;
  larger.register_parameter("extra", at::ones({1}));
  EXPECT_THAT(error_of([&] { load(larger, path); }), HasSubstr("no tensor 'extra'"));
  save(larger, folder / "larger");
  Net net;
  const Tensor x = at::randn({2, 40});
  const Tensor before = net.forward(x);
  EXPECT_THAT(error_of([&] { load(net, folder / "larger"); }),
              HasSubstr("\"extra\", which the model lacks"));

  const std::string bytes = read_file(path);
  for (size_t size = 1; size < bytes.size(); size += 97) {
    EXPECT_THAT(error_of([&] { load(net, std::as_bytes(std::span(bytes)).first(size)); }),
                HasSubstr("truncated"));
  }
  EXPECT_TRUE(net.forward(x).equal(before));
}

TEST_F(Serialization, AFailedSaveKeepsTheOldFile) {
  write_file(path, "precious");
  Net net;
  EXPECT_THAT(error_of([&] { save(net, path, {{"note", "\xFF"}}); }), HasSubstr("UTF-8"));
  EXPECT_THAT(error_of([&] { save(net, path / "below"); }), HasSubstr("cannot write"));
  {
    OutputFile abandoned(path);
    abandoned.write(std::as_bytes(std::span("half")));
  }
  EXPECT_EQ(read_file(path), "precious");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Serialization, AnUninitializedModuleTouchesNoMemoryAndNoGenerator) {
  struct Large : nn::Module {
    nn::Linear layer = register_module("layer", nn::Linear(4096, 4096));
    Tensor own = register_parameter("own", torch::randn({4096, 4096}));
    Tensor constant = at::ones({3}) * 2;
  };
  const Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  const auto large = make_uninitialized<Large>();
  EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(state));
  EXPECT_TRUE(large->constant.equal(at::full({3}, 2.0)));
  const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  for (const Tensor& weight : {large->layer->weight, large->own}) {
    std::vector<unsigned char> resident(weight.nbytes() / page);
    auto* data = static_cast<char*>(weight.data_ptr());
    ASSERT_EQ(::mincore(data - reinterpret_cast<uintptr_t>(data) % page, weight.nbytes(),
                        resident.data()),
              0);
    EXPECT_LT(std::ranges::count(resident, 1), std::ssize(resident) / 10);
  }
  EXPECT_GT(at::zeros({9}).normal_().norm().item<double>(), 0);
}

/// Checks the output that the file records. A fixture must never be written again.
Net open_fixture(const char* path, int64_t width = 64) {
  Net net(width);
  const Attachments attachments = load(net, path);
  const auto expected =
      nlohmann::json::parse(attachments.at("output.json")).get<std::vector<float>>();
  EXPECT_TRUE(
      close(net.forward(at::linspace(-1, 1, 40).unsqueeze(0))[0], at::tensor(expected), 0.01));
  return net;
}

TEST_F(Serialization, OpensAFileOfFormatVersion1) {
  open_fixture(FIXTURES "/format-v1.safetensors");
  const SmashReport report = inspect(FIXTURES "/format-v1.safetensors");
  EXPECT_EQ(report["first.weight"].format, "int3-g16-zp");
  EXPECT_EQ(report["rest.0.weight"].format, "nf4-g32");
  EXPECT_EQ(report["rest.2.weight"].format, "f16");
  EXPECT_EQ(report["first.weight"].role, Role::kLinear);
}

TEST_F(Serialization, OpensSparseWeightsOfFormatVersion1) {
  const Net net = open_fixture(FIXTURES "/format-v1-sparse.safetensors");
  const SmashReport report = inspect(FIXTURES "/format-v1-sparse.safetensors");
  EXPECT_EQ(report["first.weight"].format, "int4-g16-zp+2:4");
  EXPECT_EQ(report["rest.0.weight"].format, "iq4_nl-g32+bitmask");
  EXPECT_EQ(report["rest.2.weight"].format, "f32+bitmask");
  EXPECT_FALSE(is_packed(net.named_parameters()["rest.2.weight"]));
}

TEST_F(Serialization, OpensTrellisCodesOfFormatVersion1) {
  open_fixture(FIXTURES "/format-v1-trellis.safetensors", 264);
  const SmashReport report = inspect(FIXTURES "/format-v1-trellis.safetensors");
  EXPECT_EQ(report["first.weight"].format, "trellis2-g40+h8");
  EXPECT_EQ(report["rest.0.weight"].format, "trellis5-g128+h8");
  EXPECT_EQ(report["rest.2.weight"].format, "trellis3-g48+h16");
}

TEST_F(Serialization, OpensInputTransformsOfFormatVersion1) {
  open_fixture(FIXTURES "/format-v1-calibrated.safetensors");
  const SmashReport report = inspect(FIXTURES "/format-v1-calibrated.safetensors");
  EXPECT_EQ(report["first.weight"].format, "q4_0+threshold+h8+a8");
}

TEST_F(Serialization, OpensFactorsAndResizedTensorsOfFormatVersion1) {
  EXPECT_EQ(open_fixture(FIXTURES "/format-v1-factors.safetensors").first->weight.size(0), 48);
  const SmashReport report = inspect(FIXTURES "/format-v1-factors.safetensors");
  EXPECT_EQ(report["first.weight"].format, "int3-g32+rank4");
  EXPECT_EQ(report["rest.0.weight"].format, "rank4");
}

}  // namespace
}  // namespace torchsmash::testing
