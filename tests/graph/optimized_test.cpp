// What the optimized executor keeps of a graph's meaning, and how it uses threads and memory.
#include <thread>

#include "tests/graph/script.h"
#include "torchsmash/analysis/op_profile.h"
#include "torchsmash/base/thread_mode.h"

namespace torchsmash::testing {
namespace {

using ::testing::Contains;
using ::testing::Pair;

TEST_F(OptimizedExecutor, OpsThatDependOnLayoutsOrAliasesKeepTheirResults) {
  for (const std::string_view steps :
       {"{0}.transpose(1, 2).contiguous().sub_({0}.transpose(1, 2)[:, :1])",
        "torch._pdist_forward({0}[1])",
        "torch.native_group_norm({0}, None, None, 2, 32, 20, 4, 1e-5)[0]",
        "{0}.as_strided([7, 5], [3, 2])", "[torch.mul(x.sin(), x, out={1}[0:2]).add_({0}), {1}][1]",
        "{0}.relu()"}) {
    Script script;
    const std::string y =
        script.let("torch.conv1d(x, {}, None, 1, 'same')", script.weight({32, 32, 3}));
    const std::string buffer = script.let("torch.zeros_like(x)");
    script.finish(script.let("{}", fmt::format(fmt::runtime(steps), y, buffer)));
    EXPECT_TRUE(script.matches(at::randn({2, 32, 20})));
    EXPECT_EQ(script.fused().contains("conv1d+relu"), steps.ends_with("relu()"));
  }
}

TEST_F(OptimizedExecutor, AResidualBlockIsOneOpThatManyThreadsCall) {
  Script script;
  const std::string layer =
      script.let("torch.conv2d(x, {}, None, 1, 1)", script.weight({32, 32, 3, 3}));
  script.finish(script.let("torch.relu_({}.add_(x))", batch_norm(script, {layer, 32})));
  EXPECT_THAT(script.fused(), ::testing::ElementsAre(Pair("conv2d+batch_norm+add+relu", 1)));
  const Tensor x = at::randn({2, 32, 20, 20});
  ASSERT_TRUE(script.matches(x));
  const Tensor first = script.run(x)[0].toTensor();
  EXPECT_TRUE(first.is_contiguous());

  const auto op_names = [&] {
    return c10::fmap(profile_ops([&] { script.run(x); }), [](const OpTime& one) { return one.op; });
  };
  EXPECT_THAT(op_names(), AllOf(Contains("conv2d+batch_norm+add+relu"),
                                ::testing::Not(Contains("batch_norm"))));
  {
    const ThreadMode op_by_op(ThreadMode::kOpByOp);
    EXPECT_THAT(op_names(), Contains("batch_norm"));
  }
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 20; ++i) EXPECT_TRUE(script.run(x)[0].toTensor().equal(first));
    });
  }
}

TEST_F(OptimizedExecutor, ASumThatNoLayerAddsIsFusedWithItsNorm) {
  for (const char* const other :
       {"x", "x[0]", "x[:1]", "x[0, 0]", "x[:, :1]", "x[..., :1]", "x.double()"}) {
    for (const std::string view : {"", ".view(-1, 40)", ".view(4, -1, 20)"}) {
      Script script;
      const int64_t width = view.ends_with("20)") ? 20 : 40;
      const std::string y = script.let("torch.linear(x, {}).tanh()", script.weight({40, 40}));
      const std::string sum = script.let("{}.add_({}){}", y, other, view);
      script.finish(fmt::format("torch.layer_norm({0}, [{1}], {2}, {2}), {0}", sum, width,
                                script.parameter(at::randn({width}))));
      EXPECT_EQ(script.fused().count(view.empty() ? "add+layer_norm" : "add+view+layer_norm"), 1);
      EXPECT_TRUE(script.matches(at::randn({2, 6, 40})));
    }
  }
}

TEST_F(OptimizedExecutor, SeesChangedTensorsAndGivesGradients) {
  Script script;
  const std::string weight = script.weight({40, 32});
  script.finish(script.let("torch.linear(x, {}) + {}", weight, script.parameter(at::zeros({40}))));
  const Tensor x = at::randn({3, 32});
  const Tensor before = script.run(x)[0].toTensor();
  script.module().attr("p1").toTensor().add_(1);
  EXPECT_TRUE(close(script.run(x)[0].toTensor(), before + 1));

  const at::AutoGradMode with_gradients(true);
  script.run(x.requires_grad_())[0].toTensor().sum().backward();
  EXPECT_TRUE(close(x.grad()[0], dense(script.module().attr("p0").toTensor()).sum(0)));
}

TEST_F(OptimizedExecutor, FoldsConstantsThatNeitherChangeNorEscape) {
  for (const auto& [rest, folds] : {std::pair("{0} + {1}", true),
                                    {"{0} + {1}.add_(1)", false},
                                    {"{0} + {1}, {1}[0]", false},
                                    {"{0} + torch.einsum('ij->ij', {1}).mul_(2)", false}}) {
    Script script;
    const Tensor values = at::randn({40});
    const std::string table = script.parameter(values);
    const std::string bias = script.let("torch.outer(torch.arange(3.), {}).cos()", table);
    const std::string y = script.let("torch.linear(x, {})", script.weight({40, 32}));
    script.finish(fmt::format(fmt::runtime(rest), y, bias));
    const Tensor x = at::randn({3, 32});
    for (const c10::IValue& output : script.run(x)) output.toTensor().fill_(7);
    EXPECT_TRUE(script.matches(x));
    const auto ops =
        c10::fmap(profile_ops([&] { script.run(x); }), [](const OpTime& one) { return one.op; });
    EXPECT_EQ(std::ranges::count(ops, "cos") == 0, folds) << rest;
    for (const Tensor& copy : {values, script.module().attr("p0").toTensor()})
      copy.data_ptr<float>()[5] += 1;
    EXPECT_TRUE(script.matches(x));
  }
  Script script;
  script.finish(script.let("torch.linear(x, {}) + torch.rand([40])", script.weight({40, 32})));
  const Tensor x = at::randn({3, 32});
  EXPECT_FALSE(script.run(x)[0].toTensor().equal(script.run(x)[0].toTensor()));
}

TEST_F(OptimizedExecutor, TheWorkspaceSettlesAndShrinks) {
  const Workspace workspace;
  const auto call = [&](int64_t floats) {
    const Workspace::Call scope(workspace);
    Tensor x = empty_output({floats});
    for (int i = 0; i < 5; ++i) x = empty_output({floats - i});
  };
  for (int i = 0; i < 3; ++i) call(1 << 20);
  EXPECT_LE(workspace.spare_bytes(), 2 * (4 << 20));
  EXPECT_GT(workspace.spare_bytes(), 4 << 20);
  for (int i = 0; i < 20; ++i) call(1 << 15);
  EXPECT_LE(workspace.spare_bytes(), 2 * (4 << 15));
}

}  // namespace
}  // namespace torchsmash::testing
