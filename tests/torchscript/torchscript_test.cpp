// tests/oracle/test_torchscript.py has the cases that need Python to trace, script or load.
#include <torch/csrc/jit/codegen/fuser/interface.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/tensorexpr/kernel.h>

#include "tests/support/tensors.h"

#include "torchsmash/io/safetensors.h"

namespace torchsmash::testing {
namespace {

namespace jit = torch::jit;

jit::Module make_module(const std::map<std::string, Tensor>& parameters,
                        const std::string& source) {
  jit::Module module("__torch__.Net");
  module.register_attribute("training", c10::BoolType::get(), false);
  for (const auto& [name, tensor] : parameters) module.register_parameter(name, tensor, false);
  module.define(source);
  return module;
}

/// `w` is used as [in, out], and `table` is added, which a fuser would like to take.
jit::Module make_net() {
  return make_module(
      {{"w", at::randn({40, 64})}, {"table", at::randn({1, 6, 64})}, {"head", at::randn({10, 64})}},
      R"(
def forward(self, x):
  return torch.linear(torch.relu(torch.matmul(x, self.w) * 2 + self.table) * 3, self.head)
)");
}

Tensor call(jit::Module module, const Tensor& x) { return module.forward({x}).toTensor(); }

class TorchScript : public Seeded {
 protected:
  void SetUp() override {
    Seeded::SetUp();
    x = at::randn({6, 40});
    // The fuser is on in PyTorch's own builds, but needs this where LibTorch has no LLVM.
    jit::overrideCanFuseOnCPU(true);
    jit::tensorexpr::getTEMustUseLLVMOnCPU() = false;
  }

  /// The JIT optimizes after its first calls.
  void expect_steady(const jit::Module& module, const Tensor& expected,
                     double tolerance = 1e-5) const {
    for (int i = 0; i < 4; ++i)
      EXPECT_TRUE(close(call(module, x), expected, tolerance)) << "call " << i;
  }

  Tensor x;
  TemporaryFolder folder;
  std::filesystem::path path = folder / "net.pt";
};

TEST_F(TorchScript, TheFuserSeesAMask) {
  jit::Module module("Gate");
  const Tensor gate = at::randn(x.sizes());
  const Tensor keep = gate.gt(0);
  module.register_parameter("gate", gate, /*is_buffer=*/false);
  module.define("def forward(self, x):\n  return (x * self.gate + x).relu() * 2\n");
  const Tensor expected = (x * gate * keep + x).relu() * 2;
  mask(gate, keep);
  expect_steady(module, expected);
}

TEST_F(TorchScript, TheCallersModuleRunsPackedAlsoIfFrozenOrWarm) {
  for (const bool frozen : {false, true}) {
    const jit::Module net = frozen ? jit::freeze(make_net()) : make_net();
    const Tensor before = call(net, x);
    expect_steady(net, before);
    const SmashedModel smashed = smash(net);
    expect_steady(net, before, 0.03);
    const SmashReport report = smashed.report();
    EXPECT_EQ(report["w"].fused_calls, 4);
    EXPECT_EQ(report["head"].fused_calls, 4);
    EXPECT_EQ(report["table"].role, Role::kEmbedding);
    EXPECT_EQ(report["table"].kernel, "dense");
    EXPECT_LT(report.bytes(), report.original_bytes() * 28 / 100);
  }
}

TEST_F(TorchScript, BothFlavorsGiveTheSameValuesUnderBothLoaders) {
  for (const Flavor flavor : {Flavor::kPortable, Flavor::kRuntime}) {
    const jit::Module net = make_net();
    const SmashedModel smashed = smash(net, SmashConfig().add("rtn:activations=float"));
    smashed.save(path, flavor);
    expect_steady(jit::load(path), call(net, x));
    const jit::Module loaded = load_torchscript(path);
    expect_steady(loaded, call(net, x));
    EXPECT_EQ(calls_of(loaded.attr("w").toTensor()).fused, 4);
    EXPECT_EQ(loaded.get_methods().size(), 1U);
    EXPECT_EQ(loaded.num_slots(), net.num_slots());
    EXPECT_EQ(inspect(path)["w"].algorithm, "rtn");
    EXPECT_EQ(inspect(path).original_bytes(), smashed.report().original_bytes());

    jit::load(path).save(folder / "again.pt");
    EXPECT_TRUE(is_packed(load_torchscript(folder / "again.pt").attr("w").toTensor()));
  }
}

TEST_F(TorchScript, StockOpsDecodeEveryFormatExactly) {
  for (const char* pruner : {"", "magnitude:sparsity=0.7", "magnitude:pattern=2:4",
                             "random:pattern=1:8", "magnitude:sparsity=1"}) {
    for (const char* quantizer :
         {"", "half:dtype=bf16", "rtn:bits=8", "rtn:group_size=7", "rtn:bits=3,symmetric=false",
          "rtn:bits=2,group_size=row", "rtn:codebook=iq4_nl", "rtn:codebook=trellis,bits=3",
          "rtn:codebook=trellis,bits=5,group_size=20"}) {
      SmashConfig config;
      for (const std::string_view algorithm : {pruner, quantizer}) {
        if (!algorithm.empty()) config.add(algorithm);
      }
      const jit::Module net = make_module({{"w", at::randn({9, 15, 3})}}, R"(
def forward(self, x):
  return torch.conv1d(x, self.w)
def weight(self):
  return self.w + 0
)");
      smash(net, config).save(path);
      EXPECT_TRUE(
          jit::load(path).run_method("weight").toTensor().equal(dense(net.attr("w").toTensor())))
          << pruner << " " << quantizer;
    }
  }
}

TEST_F(TorchScript, MasksHoldThroughTheOptimizerAndAFile) {
  const jit::Module net = jit::freeze(make_net());
  expect_steady(net, call(net, x));
  DataNormSparsifier sparsifier;
  EXPECT_EQ(sparsifier.add_module(net).size(), 3U);
  sparsifier.step();
  const auto masked = [&](const char* name) { return sparsifier.get_data(name, false); };
  const Tensor expected =
      at::linear((x.matmul(masked("w")) * 2 + masked("table")).relu() * 3, masked("head"));
  expect_steady(net, expected);
  save_torchscript(net, path);
  expect_steady(jit::load(path), expected);
}

TEST_F(TorchScript, CompileFoldsNormsAndLeavesPackedWeightsPacked) {
  const jit::Module net = make_module({{"conv", at::randn({8, 6, 3})},
                                       {"mean", at::randn({8})},
                                       {"variance", at::rand({8}) + 1},
                                       {"w", at::randn({38, 32})}},
                                      R"(
def forward(self, x):
  y = torch.batch_norm(torch.conv1d(x.unsqueeze(0), self.conv), None, None, self.mean, self.variance, self.training, 0.1, 1e-5, False)
  return torch.linear(torch.dropout(y, 0.5, self.training), self.w.t())
)");
  const SmashedModel first = smash(net, SmashConfig().add("rtn:include=w,activations=float"));
  const Tensor before = call(net, x);
  const SmashedModel second = smash(first, SmashConfig().add(Half{}).add(Compile{}));
  expect_steady(net, before, 2e-3);
  EXPECT_EQ(second.report()["conv"].format, "f16");
  EXPECT_EQ(second.report()["w"].format, "q4_0");
  EXPECT_EQ(second.report().dense_fallbacks(), 0);
  const std::string graph = net.get_method("forward").graph()->toString(false);
  EXPECT_THAT(graph,
              ::testing::Not(::testing::AnyOf(HasSubstr("batch_norm"), HasSubstr("dropout"))));
  second.save(path);
  expect_steady(jit::load(path), before, 2e-3);
  EXPECT_THAT(error_of([] { smash(Net().first, SmashConfig().add("compile")); }),
              HasSubstr("a module tree has none"));
}

TEST_F(TorchScript, CompileKeepsImagesChannelsLastWhereNothingCanTell) {
  const auto compiled_graph = [&](const std::string& ending, const Tensor& image) {
    const jit::Module net =
        make_module({{"a", at::randn({8, 3, 3, 3})}, {"b", at::randn({8, 8, 1, 1})}}, R"(
def forward(self, x):
  y = torch.relu_(torch.conv2d(x, self.a))
  z = torch.conv2d(y, self.b).add_(y)
)" + ending);
    x = image;
    const Tensor before = call(net, x);
    smash(net, SmashConfig().add(Compile{})).save(path);
    expect_steady(net, before);
    expect_steady(jit::load(path), before);
    EXPECT_EQ(call(net, x).strides(), before.strides());
    return net.get_method("forward").graph()->toString(false);
  };
  const auto is_changed = HasSubstr("aten::movedim");
  const Tensor batch = at::randn({2, 3, 7, 6});
  EXPECT_THAT(compiled_graph("  return z.permute(0, 2, 3, 1).view(2, -1)\n",
                             batch.contiguous(at::MemoryFormat::ChannelsLast)),
              is_changed);
  EXPECT_THAT(compiled_graph("  return torch.ones([2, 5, 4, 8]).permute(0, 3, 1, 2) + z\n", batch),
              is_changed);
  EXPECT_THAT(compiled_graph("  return z.view(-1)\n", batch), is_changed);
  EXPECT_THAT(compiled_graph("  return torch.cat([y, z], -3)\n", batch[0]), is_changed);
  EXPECT_THAT(
      compiled_graph("  if bool(x.sum() < 1e9):\n    z = z.view(2, -1)\n  return z\n", batch),
      is_changed);
  EXPECT_THAT(compiled_graph("  z.view(-1)[:9].zero_()\n  return z\n", batch),
              ::testing::Not(is_changed));
  EXPECT_THAT(compiled_graph("  flat = z.view(-1)\n  z.mul_(2)\n  return flat\n", batch),
              ::testing::Not(is_changed));
}

TEST_F(TorchScript, TablesArePrunedAndQuantized) {
  const jit::Module net =
      make_module({{"table", at::randn({50, 16})}, {"w", at::randn({4, 16})}}, R"(
def forward(self, ids):
  return torch.linear(torch.embedding(self.table, ids), self.w)
)");
  post_training_sparse_quantize(net, DataNormSparsifier());
  EXPECT_EQ(zeros_of(net.attr("table").toTensor()), 400);
  EXPECT_FALSE(is_packed(net.attr("w").toTensor()));
  save_torchscript(net, path);
  EXPECT_TRUE(close(call(jit::load(path), at::arange(50)), call(net, at::arange(50))));
}

TEST_F(TorchScript, AFailureLeavesTheModuleAsItWas) {
  const jit::Module net = jit::freeze(make_net());
  const std::string graph = net.get_method("forward").graph()->toString();
  EXPECT_THAT(
      error_of([&] { smash(net, SmashConfig().add("compile").add("rtn:include=nothing")); }),
      HasSubstr("matches no weight"));
  preview(net);
  EXPECT_EQ(net.get_method("forward").graph()->toString(), graph);

  const jit::Module counter =
      make_module({{"w", at::ones({8, 8})}},
                  "def forward(self, x):\n  return torch.linear(x, self.w.add_(1))\n");
  EXPECT_THAT(error_of([&] { smash(counter); }), HasSubstr("nothing to compress"));
  EXPECT_THAT(error_of([&] { return Model(counter, "froward"); }),
              HasSubstr("did you mean \"forward\""));
}

TEST_F(TorchScript, TheAgentTakesAMethodNamedInputsAndAnOutput) {
  jit::Module net = make_module({{"w", at::randn({10, 40})}}, "");
  net.register_attribute("calls", c10::IntType::get(), 0);
  net.define(R"(
def score(self, x: Tensor, unused: Optional[Tensor], scale: Tensor):
  self.calls += 1
  y = torch.dropout(torch.linear(x, self.w), 0.5, self.training)
  return None, {"fixed": [x], "scaled": [x, y * scale]}
)");
  net.train();
  Safetensors{{{"x", x}, {"scale", at::ones({6, 1})}}}.write(folder / "data");
  Model model(net);
  const DataModule data = DataModule::from_safetensors(folder / "data", model.input_names(), 4);
  EXPECT_THAT(error_of([&] { DataModule::from_safetensors(folder / "data", {"x"}); }),
              HasSubstr("\"scale\", which is no input"));
  EvaluationAgent agent(Task({"kl_divergence", "disk_memory"}, data));
  model.select_output("1.scaled.1");
  agent.evaluate(model);
  EXPECT_EQ(agent.evaluate(model)["kl_divergence"].value, 0);
  const SmashedModel smashed = smash(model);
  const Evaluation result = agent.evaluate(smashed);
  EXPECT_GT(result["kl_divergence"].value, 0);
  smashed.save(path);
  EXPECT_NEAR(result["disk_memory"].value * 1e6,
              static_cast<double>(std::filesystem::file_size(path)), 256);
  EXPECT_TRUE(net.is_training());
  EXPECT_EQ(net.attr("calls").toInt(), 0);
  model.select_output("1.scaled");
  EXPECT_THAT(error_of([&] { agent.evaluate(model); }), HasSubstr("did you mean \"1.scaled.0\""));
}

TEST_F(TorchScript, CalibratingATraceFromTrainingModeLeavesItsBuffersAndItsMode) {
  jit::Module net = make_module({{"w", at::randn({10, 40})}}, "");
  net.register_buffer("mean", at::zeros({10}));
  net.register_buffer("variance", at::ones({10}));
  net.define(R"(
def forward(self, x):
  y = torch.linear(x, self.w)
  y = torch.batch_norm(y, None, None, self.mean, self.variance, True, 0.1, 1e-5, False)
  return torch.dropout(y, 0.5, True)
)");
  net.train();
  const SmashReport report =
      smash(net, SmashConfig().add("gptq").add_data(DataModule::from_tensors(at::randn({64, 40}))))
          .report();
  EXPECT_THAT(report.warnings, ::testing::Contains(HasSubstr("call eval() and trace it again")));
  EXPECT_TRUE(net.is_training());
  EXPECT_TRUE(net.attr("mean").toTensor().equal(at::zeros({10})));
  EXPECT_TRUE(net.attr("variance").toTensor().equal(at::ones({10})));
}

/// The fixtures must never be written again.
TEST_F(TorchScript, OpensFilesOfFormatVersion1) {
  x = at::linspace(-1, 1, 240).view({6, 40});
  for (const char* file : {FIXTURES "/portable-v1.pt", FIXTURES "/runtime-v1.pt"}) {
    jit::ExtraFilesMap extra_files;
    const jit::Module net = load_torchscript(file, extra_files);
    const Tensor expected =
        at::tensor(nlohmann::json::parse(extra_files.at("output.json")).get<std::vector<float>>())
            .view({1, 6, 10});
    EXPECT_TRUE(is_packed(net.attr("w").toTensor()));
    expect_steady(net, expected, 0.02);
    expect_steady(jit::load(file), expected, 0.02);
  }
}

TEST_F(TorchScript, AModuleFromTorchSaveIsACheckpoint) {
  const auto net = std::make_shared<Net>();
  torch::serialize::OutputArchive archive;
  net->save(archive);
  archive.save_to(path);
  EXPECT_THAT(error_of([&] { load_torchscript(path); }),
              HasSubstr("from torch::save, with no code"));
  smash_checkpoint(path, folder / "small");
  Net loaded;
  load(loaded, folder / "small");
  EXPECT_TRUE(close(loaded.forward(x), net->forward(x), 0.03));
}

}  // namespace
}  // namespace torchsmash::testing
