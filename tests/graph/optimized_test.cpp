// The optimized executor, against LibTorch's own interpreter on the dequantized weights.
#include <fmt/format.h>

#include <random>
#include <thread>

#include "tests/support/tensors.h"

#include "torchsmash/analysis/op_profile.h"
#include "torchsmash/torchscript/optimized_methods.h"

namespace torchsmash::testing {
namespace {

namespace jit = torch::jit;
using ::testing::Contains;
using ::testing::Pair;

/// A TorchScript method of `x`, which is written a line at a time.
class Script {
 public:
  /// With `is_static`, most weights get static inputs. The expected results then come from the same
  /// packed weights, op by op.
  explicit Script(bool is_static = false) : is_static_(is_static) {}

  /// Returns the expression for a new parameter. One with several axes is packed.
  std::string parameter(const Tensor& values) {
    const std::string name = fmt::format("p{}", count_++);
    const Tensor packed = values.clone();
    const bool is_weight =
        values.dim() > 1 && values.numel() > std::max<int64_t>(values.size(0), 100);
    Tensor plain = values;
    if (is_weight && is_static_ && values.size(1) > 1 && count_ % 7 != 0) {
      plain = pack_static(packed);
    } else if (is_weight) {
      plain = pack_at(packed, 8).clone(at::MemoryFormat::Contiguous);
    }
    plain_.register_parameter(name, plain, false);
    packed_.register_parameter(name, packed, false);
    return "self." + name;
  }

  std::string weight(at::IntArrayRef shape) {
    return parameter(at::randn(shape) / std::sqrt(c10::multiply_integers(shape.slice(1))));
  }

  /// Returns the expression for a weight that is packed in both modules.
  std::string parameter(const CompressedWeight& compressed) {
    const std::string name = fmt::format("p{}", count_++);
    const Tensor packed = at::empty(compressed.shape);
    pack(packed, compressed);
    for (jit::Module* module : {&plain_, &packed_}) module->register_parameter(name, packed, false);
    return "self." + name;
  }

  /// Assigns the expression to a new variable, and returns that.
  template <typename... Arguments>
  std::string let(fmt::format_string<Arguments...> expression, Arguments&&... arguments) {
    const std::string name = fmt::format("v{}", count_++);
    source_ += fmt::format("  {} = {}\n", name,
                           fmt::format(expression, std::forward<Arguments>(arguments)...));
    return name;
  }

  void finish(const std::string& results) {
    source_ += fmt::format("  return ({},)\n", results);
    for (jit::Module* module : {&plain_, &packed_}) {
      module->define(source_);
      run_unoptimized(*module);
    }
    optimize_methods(packed_);
  }

  c10::Stack run(const Tensor& x) { return packed_.forward({x}).toTupleRef().elements().vec(); }

  /// Compares the results, and what the call leaves of `x`.
  ::testing::AssertionResult matches(const Tensor& x) {
    const Tensor ours = x.clone();
    const Tensor theirs = x.clone();
    c10::Stack actual = run(ours);
    c10::Stack expected = plain_.forward({theirs}).toTupleRef().elements().vec();
    actual.emplace_back(ours);
    expected.emplace_back(theirs);
    for (size_t i = 0; i < actual.size(); ++i) {
      // Float rounding can move a static input to its neighbouring code.
      if (auto same = close(actual[i].toTensor(), expected[i].toTensor(), is_static_ ? 1e-2 : 2e-4);
          !same)
        return same << " in result " << i << " of\n" << source_;
    }
    return ::testing::AssertionSuccess();
  }

  FusedOps fused() const { return fused_ops_of(packed_.get_method("forward")); }
  const jit::Module& module() const { return packed_; }

 private:
  Tensor pack_static(const Tensor& weight) const {
    CompressedWeight compressed =
        quantize_to_nearest(weight, matrix_axes(weight.dim(), 0),
                            {.bits = count_ % 2 == 0 ? 6 : 8, .group_size = weight[0].numel()});
    compressed.input_range = {8, 0.03F, count_ % 3 == 0 ? 20 : 100};
    if (count_ % 5 == 0)
      compressed.input_scales = (at::randn({weight.size(1)}) * 0.5 + 1).to(at::kHalf);
    pack(weight, compressed);
    return weight;
  }

  bool is_static_;
  jit::Module plain_{"__torch__.Plain"};
  jit::Module packed_{"__torch__.Packed"};
  std::string source_ = "def forward(self, x):\n";
  int count_ = 0;
};

class OptimizedExecutor : public Seeded {
 protected:
  struct Image {
    std::string name;
    int64_t channels = 0;
    int64_t size = 0;
  };

  void TearDown() override { at::set_num_threads(threads_); }

  template <typename T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  }

  std::string activation(Script& script, const std::string& x) {
    const char* const call = one_of(
        {"relu({})", "relu_({})", "relu6({})", "hardtanh_({}, -0.5, 2.)", "clamp({}, None, 0.3)",
         "leaky_relu({}, 0.2)", "gelu({})", "gelu({}, approximate='tanh')", "silu_({})",
         "sigmoid({})", "hardswish({})", "hardsigmoid({})", "tanh({})", "dropout({}, 0.5, False)"});
    return script.let("torch.{}", fmt::format(fmt::runtime(call), x));
  }

  static std::string batch_norm(Script& script, const Image& x) {
    const auto vector = [&] { return script.parameter(at::rand({x.channels}) + 0.5); };
    return script.let("torch.batch_norm({}, {}, {}, {}, {}, False, 0.1, 1e-3, False)", x.name,
                      vector(), vector(), vector(), vector());
  }

  Image convolution(Script& script, const Image& x, int64_t outputs, int64_t kernel,
                    int64_t groups) {
    const int64_t stride = kernel > 1 && x.size > 4 ? one_of({1, 1, 2}) : 1;
    const int64_t dilation = one_of({1, 1, 1, 2});
    const int64_t reach = (kernel - 1) * dilation + 1;
    const int64_t padding = x.size > reach ? one_of<int64_t>({reach / 2, reach / 2, 0}) : reach / 2;
    return {script.let("torch.conv2d({}, {}, {}, {}, {}, {}, {})", x.name,
                       script.weight({outputs, x.channels / groups, kernel, kernel}),
                       random() % 2 == 0 ? "None" : script.parameter(at::randn({outputs})), stride,
                       padding, dilation, groups),
            outputs, (x.size + 2 * padding - reach) / stride + 1};
  }

  /// Adds a step that keeps the shape of `x`, which `other` has too.
  std::string pointwise_step(Script& script, const std::string& x, const std::string& other) {
    switch (random() % 10) {
      case 0:
        return script.let("{} + {}", x, other);
      case 1:
        return script.let("{}.add_({}.clone())", other, x);
      case 2:
        return script.let("{}.add_({})", x == other ? x + ".clone()" : x, other);
      case 3:
        return script.let("torch.add({}, {}, alpha={})", other, x, one_of({1, 2}));
      case 4:
        return script.let("{} * 0.7 + 0.1", x);
      case 5:
        script.let("{}[0].mul_(-1.5)", other);
        return x;
      default:
        return activation(script, x);
    }
  }

  Image image_step(Script& script, const std::vector<Image>& earlier) {
    Image x = earlier.back();
    std::string other = x.name;
    for (const Image& one : earlier) {
      if (one.channels == x.channels && one.size == x.size && random() % 2 == 0) other = one.name;
    }
    switch (random() % 16) {
      case 0:
      case 1:
        return convolution(script, x, one_of<int64_t>({x.channels, 24, 40}), one_of({1, 1, 3}), 1);
      case 2:
        return convolution(script, x, x.channels, one_of({3, 5}), x.channels);
      case 3:
        return convolution(script, x, 32, 3, 2);
      case 4:
        return {script.let("torch.max_pool2d({}, 3, 2, 1)", x.name), x.channels, (x.size + 1) / 2};
      case 5:
        return {script.let("torch.cat([{}, {}], 1)", x.name, other), 2 * x.channels, x.size};
      case 6:
        x.name = script.let("{} * {}.mean([2, 3], True).sigmoid()", x.name, other);
        break;
      case 7:
        x.name = script.let("torch.adaptive_avg_pool2d({}, 1) * {}", other, x.name);
        break;
      case 8:
        x.name = script.let("{} * {}{}", x.name, script.parameter(at::randn({x.channels, 1, 1})),
                            one_of({"", ".sin().mul(2)"}));
        break;
      case 9:
        x.name = script.let("{0}.view(-1).roll(3).view({0}.size())", x.name);
        break;
      case 10:
      case 11:
        x.name = batch_norm(script, x);
        break;
      default:
        x.name = pointwise_step(script, x.name, other);
    }
    return x;
  }

  /// Takes and returns [2, 11, 48].
  std::string attention(Script& script, const std::string& x) {
    std::vector<std::string> parts;
    for (int i = 0; i < 3; ++i) {
      parts.push_back(script.let("torch.linear({}, {}).view(2, 11, 4, -1).transpose(1, 2){}", x,
                                 script.weight({48, 48}), one_of({"", ".contiguous()"})));
      if (random() % 8 == 0) script.let("{}.mul_(0.5)", x);
    }
    const char* const rest = one_of({"", ", is_causal=True", ", scale=0.1", ", x[0, :, :11]",
                                     ", x[:, None, None, :, 0].abs() > 0.2"});
    return script.let(
        "torch.scaled_dot_product_attention({}, {}, {}{}).transpose(1, 2).reshape(2, 11, 48)",
        parts[0], parts[1], parts[2], rest);
  }

  std::string token_step(Script& script, const std::string& x, const std::string& other) {
    const auto vector = [&] { return script.parameter(at::randn({48})); };
    switch (random() % 10) {
      case 0:
        return script.let("torch.linear({}, {}, {})", x, script.weight({48, 48}), vector());
      case 1:
        return script.let("torch.matmul({}, {}.t()) + {}", x, script.weight({48, 48}), vector());
      case 2:
        return script.let("torch.addmm({}, {}.view(-1, 48), {}[16:].t()).view(2, 11, 48)", vector(),
                          x, script.weight({64, 48}));
      case 3:
        return script.let("torch.layer_norm({}, [48], {}, {})", x, vector(), vector());
      case 4:
        return attention(script, x);
      default:
        return pointwise_step(script, x, other);
    }
  }

  // NOLINTNEXTLINE(bugprone-random-generator-seed): the cases must repeat.
  std::mt19937 random{1};

 private:
  at::NoGradGuard no_grad_;
  int threads_ = at::get_num_threads();
};

TEST_F(OptimizedExecutor, RandomImageGraphs) {
  for (int trial = 0; trial < 400; ++trial) {
    Script script(/*is_static=*/trial >= 200);
    std::vector<Image> images = {{"x", 24, 9}};
    images.push_back(convolution(script, images[0], 24, 3, 1));
    while (images.size() < 12) images.push_back(image_step(script, images));
    script.finish(images.back().name + ", " + images[random() % images.size()].name);
    ASSERT_TRUE(script.matches(at::randn({one_of({1, 2}), 24, 9, 9})));
  }
}

TEST_F(OptimizedExecutor, RandomTokenGraphs) {
  for (int trial = 0; trial < 200; ++trial) {
    Script script;
    std::vector<std::string> values = {"x",
                                       script.let("torch.linear(x, {})", script.weight({48, 48}))};
    while (values.size() < 9)
      values.push_back(token_step(script, values.back(), values[random() % values.size()]));
    script.finish(values.back() + ", " + values[random() % values.size()]);
    ASSERT_TRUE(script.matches(at::randn({2, 11, 48})));
  }
}

/// A matrix with one scale a row, whose inputs are rotated in blocks of 64.
struct RotatedLayer {
  RotatedLayer(int bits, const Tensor& input_scales)
      : weight(quantize_to_nearest(at::randn({80, 192}), matrix_axes(2, 0),
                                   {.bits = bits, .group_size = 192})),
        values(weight.dequantize().to(at::kDouble)) {
    weight.rotation = 64;
    weight.input_scales = input_scales.to(at::kHalf);
  }

  /// Computes the layer in double precision, with per-token rounding.
  Tensor per_token(const Tensor& x) const {
    Tensor rotation = at::eye(1, at::kDouble);
    while (rotation.size(0) < 64)
      rotation = at::kron(at::tensor({1., 1., 1., -1.}).view({2, 2}), rotation);
    const Tensor rotated =
        (x.to(at::kDouble) * weight.input_scales).matmul(at::kron(at::eye(3), rotation / 8));
    const Tensor step = rotated.abs().amax(-1, /*keepdim=*/true) / 127;
    return ((rotated / step).round() * step).matmul(values.t());
  }

  CompressedWeight weight;
  Tensor values;
};

TEST_F(OptimizedExecutor, ManyRotatedInputsOfACoarseWeightAreRoundedPerToken) {
  const Tensor signs = at::randn({192}).sign();
  const std::array<RotatedLayer, 4> layers = {
      {{5, signs}, {4, signs}, {6, -signs.flip(0)}, {8, signs}}};
  const Tensor bias = at::randn({80});
  Script script;
  std::string results;
  for (const RotatedLayer& layer : layers) {
    results += (results.empty() ? "" : ", ") + script.let("torch.linear(x, {}, {}).relu()",
                                                          script.parameter(layer.weight),
                                                          script.parameter(bias));
  }
  script.finish(results);
  EXPECT_THAT(script.fused(), Contains(Pair("shared_input", 1)));
  for (const int64_t tokens : {20, 32, 700}) {
    at::set_num_threads(tokens == 32 ? 1 : 3);
    const Tensor x = at::randn({2, tokens, 192}) * at::randn({2, tokens, 1}).exp();
    const c10::Stack outputs = script.run(x);
    for (size_t i = 0; i < layers.size(); ++i) {
      const Tensor expected = (layers[i].per_token(x) + bias).relu();
      // Rounding in blocks differs by nearly 1e-2, and float32 moves a few codes to a neighbour.
      const auto error =
          ((outputs[i].toTensor() - expected).norm() / expected.norm()).item<double>();
      EXPECT_LT(error, 2e-2);
      EXPECT_EQ(error < 1e-3, tokens >= 32 && layers[i].weight.bits <= 6) << error << " in " << i;
    }
    x[1][3][100] = NAN;
    const Tensor is_nan = script.run(x)[0].toTensor().isnan();
    EXPECT_TRUE(is_nan[1][3].all().item<bool>());
    EXPECT_EQ(is_nan.sum().item<int64_t>(), 80);
  }
}

TEST_F(OptimizedExecutor, AttentionRoundsOnlyAfterLayersThatDo) {
  for (const bool rounds : {false, true}) {
    Script script(/*is_static=*/rounds);
    const std::string heads = script.let("torch.linear(x, {})", script.weight({32, 32}));
    script.finish(fmt::format("torch.scaled_dot_product_attention({0}, {0}, {0}), {0}", heads));
    const c10::Stack results = script.run(at::randn({1, 2, 300, 32}));
    const Tensor operand = results[1].toTensor().to(at::kDouble);
    const Tensor exact = at::scaled_dot_product_attention(operand, operand, operand);
    EXPECT_LT(((results[0].toTensor() - exact).norm() / exact.norm()).item<double>(),
              rounds ? 2e-3 : 2e-6);
  }
}

TEST_F(OptimizedExecutor, MaskedValuesDoNotCoarsenTheOthers) {
  Script script(/*is_static=*/true);
  const std::string y = script.let("torch.linear(x, {})", script.weight({32, 32}));
  script.finish(fmt::format(
      "torch.scaled_dot_product_attention({0}, {0}[:, :2], x[:, :2], x[:, :1, None, :, 0] < 99, "
      "enable_gqa=True)",
      y));
  const Tensor x = at::randn({2, 4, 200, 32});
  x[1][0].slice(0, 150).fill_(9999);
  EXPECT_TRUE(script.matches(x));
}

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

TEST_F(OptimizedExecutor, RandomBlocksRunInBands) {
  for (int trial = 0; trial < 90; ++trial) {
    at::set_num_threads(one_of({1, 2, 3}));
    Script script(/*is_static=*/trial >= 50);
    const bool expands = trial % 3 != 0;
    const Image input = {"x", expands ? one_of({3, 32}) : 136, one_of({47, 60, 85})};
    Image x = input;
    const auto add_layer = [&](int64_t outputs, int64_t kernel, int64_t groups) {
      x = convolution(script, x, outputs, kernel, groups);
      x.name = script.let("torch.silu({})", batch_norm(script, x));
    };
    if (expands) add_layer(136, one_of({1, 1, 3}), 1);
    add_layer(136, one_of({2, 3, 3, 5}), 136);
    if (trial % 3 != 1) add_layer(input.channels, 1, 1);
    if (x.size == input.size && x.channels == input.channels) x.name = script.let("{} + x", x.name);
    script.finish(x.name);
    EXPECT_THAT(script.fused(), Contains(Pair("convolution_block", 1)));
    ASSERT_TRUE(
        script.matches(at::randn({one_of({1, 2}), input.channels, input.size, input.size})));
  }
}

TEST_F(OptimizedExecutor, AGateRunsWithinTheConvolutionAfterIt) {
  for (int trial = 0; trial < 60; ++trial) {
    at::set_num_threads(one_of({1, 2, 3}));
    Script script(/*is_static=*/trial >= 30);
    const Image input = {"x", one_of({20, 96, 200}), one_of({1, 7, 30})};
    Image x = convolution(script, input, input.channels, 1, 1);
    const std::string image = x.name;
    x.name = script.let("{0}.mean([2, 3], True).sigmoid() * {0}", image);
    const bool changes_image = trial % 5 == 0;
    if (changes_image) script.let("{}.mul_(2)", image);
    x = convolution(script, x, input.channels, one_of({1, 1, 3}), 1);
    x.name = batch_norm(script, x);
    if (x.size == input.size) x.name = script.let("{}.add_({})", image, x.name);
    script.finish(convolution(script, x, 32, 1, 1).name);
    EXPECT_EQ(script.fused().contains("gated_convolution"), !changes_image);
    ASSERT_TRUE(
        script.matches(at::randn({one_of({1, 3}), input.channels, input.size, input.size})));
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
    const ReferenceMode op_by_op;
    EXPECT_THAT(op_names(), Contains("batch_norm"));
  }
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 20; ++i) EXPECT_TRUE(script.run(x)[0].toTensor().equal(first));
    });
  }
}

TEST_F(OptimizedExecutor, StaticLayersPassCodesButKeepNan) {
  Script script(/*is_static=*/true);
  const auto layer = [&](const std::string& x) {
    return script.let("torch.conv2d({}, {}, None, 1, 1).relu()", x, script.weight({32, 32, 3, 3}));
  };
  script.finish(layer(script.let("torch.max_pool2d({}, 2)", layer("x"))));
  EXPECT_THAT(script.fused(), Contains(Pair("static_link", 2)));
  const Tensor x = at::randn({2, 32, 12, 12});
  ASSERT_TRUE(script.matches(x));
  const Tensor before = script.run(x)[0].toTensor();
  x[1][3][0][0] = NAN;
  const Tensor after = script.run(x)[0].toTensor();
  EXPECT_TRUE(close(after[0], before[0], 1e-2));
  EXPECT_TRUE(after[1][0][0][0].isnan().item<bool>());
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

TEST_F(OptimizedExecutor, AConcatenationWritesCodesForTheLayerAfterIt) {
  Script script(/*is_static=*/true);
  const std::string grown =
      script.let("torch.conv2d(x, {}, None, 1, 1)", script.weight({12, 32, 3, 3}));
  const std::string joined = script.let("torch.cat([x, {}], 1)", grown);
  const std::string normal = script.let("{}.relu_()", batch_norm(script, {joined, 44}));
  script.finish(script.let("torch.conv2d({}, {})", normal, script.weight({32, 44, 1, 1})));
  EXPECT_THAT(script.fused(),
              AllOf(Contains(Pair("cat+batch_norm+relu", 1)), Contains(Pair("static_link", 1))));
  const Tensor x = at::randn({2, 32, 9, 9});
  EXPECT_TRUE(script.matches(x));
  EXPECT_TRUE(script.matches(x.contiguous(at::MemoryFormat::ChannelsLast)));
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
