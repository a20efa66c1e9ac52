#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/nn.h>

#include "tests/support/expect.h"
#include "torchsmash/torchsmash.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/quantize.h"

namespace torchsmash::testing {

namespace nn = torch::nn;
using at::Tensor;
using ::testing::AllOf;
using ::testing::HasSubstr;

class Seeded : public ::testing::Test {
 protected:
  void SetUp() override { at::manual_seed(1); }
};

/// Every element of `actual` is within `tolerance` times the largest of `expected`.
inline ::testing::AssertionResult close(const Tensor& actual, const Tensor& expected,
                                        double tolerance = 1e-5) {
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) {
    return ::testing::AssertionFailure() << actual.toString() << actual.sizes() << " is not "
                                         << expected.toString() << expected.sizes();
  }
  const auto error = (actual - expected).abs().max().item<double>();
  const auto bound = tolerance * expected.abs().max().item<double>();
  if (error <= bound) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << ", more than " << bound;
}

inline int64_t zeros_of(const Tensor& tensor) { return dense(tensor).eq(0).sum().item<int64_t>(); }

/// Packs `weight` with float activations, and returns the values that it now stands for.
inline Tensor pack_at(const Tensor& weight, int bits, int64_t output_axis = 0) {
  CompressedWeight compressed = quantize_to_nearest(
      dense(weight).detach(), matrix_axes(weight.dim(), output_axis), {.bits = bits});
  compressed.activations = Activations::kFloat;
  pack(weight, compressed);
  return compressed.dequantize().to(weight.scalar_type());
}

inline const PackedWeight::Calls& calls_of(const Tensor& weight) {
  return source_of(weight)->packed->calls();
}

/// A model with no weights.
inline Model function(std::function<Tensor(const Tensor&)> forward) {
  return {std::make_shared<nn::Module>("Function"), std::move(forward)};
}

/// But for the one about a large loss, which small random models draw at few bits.
inline std::vector<std::string> other_warnings(const SmashReport& report) {
  std::vector<std::string> warnings = report.warnings;
  std::erase_if(warnings, [](const std::string& text) { return text.starts_with("the loss is"); });
  return warnings;
}

/// A user's module with a member of each kind.
struct Net : nn::Module {
  explicit Net(int64_t width = 64)
      : first(register_module("first", nn::Linear(40, width))),
        norm(register_module("norm", nn::BatchNorm1d(width))),
        rest(register_module(
            "rest", nn::Sequential(nn::Linear(width, 48), nn::ReLU(), nn::Linear(48, 10)))) {
    eval();
  }

  Tensor forward(const Tensor& x) { return rest->forward(norm(first(x))); }

  nn::Linear first;
  nn::BatchNorm1d norm;
  nn::Sequential rest;
};

}  // namespace torchsmash::testing
