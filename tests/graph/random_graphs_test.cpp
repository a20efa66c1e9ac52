// The optimized executor on seeded random graphs.
#include <fmt/ranges.h>

#include "tests/graph/script.h"

namespace torchsmash::testing {
namespace {

class RandomGraphs : public OptimizedExecutor {
 protected:
  std::string activation(Script& script, const std::string& x) {
    const char* const call = one_of(
        {"relu({})", "relu_({})", "relu6({})", "hardtanh_({}, -0.5, 2.)", "clamp({}, None, 0.3)",
         "leaky_relu({}, 0.2)", "gelu({})", "gelu({}, approximate='tanh')", "silu_({})",
         "sigmoid({})", "hardswish({})", "hardsigmoid({})", "tanh({})", "dropout({}, 0.5, False)"});
    return script.let("torch.{}", fmt::format(fmt::runtime(call), x));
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

  /// As in Inception, several layers and a pooling read one image.
  Image branches(Script& script, const Image& x) {
    const int64_t stride = one_of({1, 2});
    const std::string pooled =
        script.let("torch.{}_pool2d({}, 3, {}, 1)", one_of({"avg", "max"}), x.name, stride);
    std::vector<std::string> parts = {pooled};
    for (int i = 0; i < 3; ++i) {
      const int64_t kernel = one_of({1, 1, 3});
      parts.push_back(script.let("torch.conv2d({}, {}, None, {}, {})", x.name,
                                 script.weight({8, x.channels, kernel, kernel}), stride,
                                 kernel / 2));
      if (random() % 8 == 0) script.let("{}.mul_(0.5)", x.name);
    }
    return {script.let("torch.cat([{}], 1)", fmt::format("{}", fmt::join(parts, ", "))),
            x.channels + 24, (x.size - 1) / stride + 1};
  }

  Image image_step(Script& script, const std::vector<Image>& earlier) {
    Image x = earlier.back();
    std::string other = x.name;
    for (const Image& one : earlier) {
      if (one.channels == x.channels && one.size == x.size && random() % 2 == 0) other = one.name;
    }
    switch (random() % 24) {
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
      case 12:
        x.name = script.let("torch.avg_pool2d({}, 3, 1, 1, {})", x.name,
                            one_of({"False", "True", "False, False", "False, True, 2"}));
        break;
      case 13:
        return {script.let("torch.{}_pool2d({}, 2, 2, 1, ceil_mode={})", one_of({"avg", "max"}),
                           x.name, one_of({"False", "True"})),
                x.channels, x.size / 2 + 1};
      case 14:
        x.name = script.let(
            "(torch.linear({}.permute(0, 2, 3, 1), {}).permute({}) * {} + {}).contiguous()", x.name,
            script.weight({x.channels, x.channels}), one_of({"0, 3, 1, 2", "0, 3, 2, 1"}),
            script.parameter(at::randn({x.channels, 1, 1})), other);
        break;
      case 15:
        x.name =
            script.let("torch.pad({}, {})", x.name,
                       one_of({"[0, 1, 1, 0]", "[1, 0, 0, 1], 'constant', 0.5", "[2, -1, 0, 1]",
                               "[1, 0, 1, 0], 'replicate'", "[0, 1, 0, 1, 0, 0]"}));
        if (random() % 4 == 0) script.let("{}.mul_(2)", earlier.back().name);
        ++x.size;
        return convolution(script, x, 24, one_of({1, 3}), 1);
      case 16:
        x.name = script.let("torch.conv2d({}, {}, None, 1, 'same')", x.name,
                            script.weight({x.channels, x.channels, 2, 4}));
        break;
      case 17:
        x.name = script.let(
            "torch.{}.view_as({})",
            fmt::format(
                fmt::runtime(one_of(
                    {"group_norm({}, 4)", "group_norm({}.flatten(2), 2)",
                     "max_pool1d({}.flatten(2), 3, 1, 1)",
                     "instance_norm({}, None, None, None, None, True, 0.1, 1., False).add(1)"})),
                x.name),
            x.name);
        break;
      case 18:
        return {script.let("torch.upsample_bilinear2d({}, [7, 7], False, None)", x.name),
                x.channels, 7};
      case 19:
        return branches(script, x);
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
      case 5: {
        const std::string sum = script.let("{}{}", pointwise_step(script, x, other),
                                           one_of({"", ".reshape(2, -1, 48)"}));
        return script.let("torch.layer_norm({}, [48], {}){}", sum, vector(),
                          one_of<std::string>({"", " + " + sum}));
      }
      default:
        return pointwise_step(script, x, other);
    }
  }
};

TEST_F(RandomGraphs, OfImages) {
  for (int trial = 0; trial < 400; ++trial) {
    Script script(/*is_static=*/trial >= 200);
    std::vector<Image> images = {{"x", 24, 9}};
    images.push_back(convolution(script, images[0], 24, 3, 1));
    while (images.size() < 12) images.push_back(image_step(script, images));
    script.finish(images.back().name + ", " + images[random() % images.size()].name);
    ASSERT_TRUE(script.matches(at::randn({one_of({1, 2}), 24, 9, 9})));
  }
}

TEST_F(RandomGraphs, OfTokens) {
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

}  // namespace
}  // namespace torchsmash::testing
