// Builds graphs for the optimized executor, and runs them on LibTorch's own interpreter too.
#pragma once

#include <fmt/format.h>

#include <random>

#include "tests/support/tensors.h"
#include "torchsmash/torchscript/optimized_methods.h"

namespace torchsmash::testing {

namespace jit = torch::jit;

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
    const Tensor packed = at::empty(compressed.shape);
    pack(packed, compressed);
    return shared_parameter(packed);
  }

  /// Returns the expression for a parameter that is this very tensor in both modules.
  std::string shared_parameter(const Tensor& tensor) {
    const std::string name = fmt::format("p{}", count_++);
    for (jit::Module* module : {&plain_, &packed_}) module->register_parameter(name, tensor, false);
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

  c10::Stack expected(const Tensor& x) { return plain_.forward({x}).toTupleRef().elements().vec(); }
  c10::Stack run(const Tensor& x) { return packed_.forward({x}).toTupleRef().elements().vec(); }

  /// Compares the results, and what the call leaves of `x`.
  ::testing::AssertionResult matches(const Tensor& x) {
    const Tensor ours = x.clone();
    const Tensor theirs = x.clone();
    c10::Stack actual = run(ours);
    c10::Stack wanted = expected(theirs);
    actual.emplace_back(ours);
    wanted.emplace_back(theirs);
    for (size_t i = 0; i < actual.size(); ++i) {
      // Float rounding can move a static input to its neighbouring code.
      if (auto same = close(actual[i].toTensor(), wanted[i].toTensor(), is_static_ ? 1e-2 : 2e-4);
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
    const bool pads_unevenly = padding > 0 && random() % 3 == 0;
    const std::string image = pads_unevenly ? script.let("torch.pad({0}, [{1}, {2}, {2}, {1}])",
                                                         x.name, padding - 1, padding + 1)
                                            : x.name;
    return {script.let("torch.conv2d({}, {}, {}, {}, {}, {}, {})", image,
                       script.weight({outputs, x.channels / groups, kernel, kernel}),
                       random() % 2 == 0 ? "None" : script.parameter(at::randn({outputs})), stride,
                       pads_unevenly ? 0 : padding, dilation, groups),
            outputs, (x.size + 2 * padding - reach) / stride + 1};
  }

  // NOLINTNEXTLINE(bugprone-random-generator-seed): the cases must repeat.
  std::mt19937 random{1};

 private:
  at::NoGradGuard no_grad_;
  int threads_ = at::get_num_threads();
};

}  // namespace torchsmash::testing
