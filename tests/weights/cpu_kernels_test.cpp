// What lies between LibTorch's ops and the CPU kernels: layouts, threads and convolution windows.
#include <cstring>
#include <random>

#include "tests/support/tensors.h"

#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash::testing {
namespace {

class CpuKernels : public Seeded {
 protected:
  void TearDown() override { at::set_num_threads(threads_); }

 private:
  at::NoGradGuard no_grad_;
  int threads_ = at::get_num_threads();
};

/// `x` with each block of 32 along its last axis rounded to 8 bits, with the headroom that
/// `RoundedBlock` leaves for weights of `bits`.
Tensor rounded_inputs(const Tensor& x, int bits = 8) {
  const Tensor blocks = x.unflatten(-1, {-1, 32});
  const auto pair_sums = [](const Tensor& values) { return values.unflatten(-1, {-1, 2}).sum(-1); };
  const auto lane_sums = [&](Tensor values) {
    while (values.size(-1) > 4) values = values.chunk(2, -1)[0] + values.chunk(2, -1)[1];
    return pair_sums(values);
  };
  Tensor sizes = blocks.abs();
  if (bits == 8) sizes = at::cat({sizes, pair_sums(blocks).abs() * (127.0F / 126)}, -1);
  if (bits == 5 || bits == 6)
    sizes = at::cat(
        {sizes, (lane_sums(sizes) + lane_sums(blocks).abs()) * std::ldexp(127, bits - 16)}, -1);
  for (const Tensor& half : bits == 7 ? blocks.chunk(2, -1) : std::vector<Tensor>())
    sizes = at::cat({sizes, (lane_sums(half.abs()) + lane_sums(half).abs()) * 0.25}, -1);
  const Tensor peaks = sizes.amax(-1, /*keepdim=*/true).clamp_min(1e-30);
  return ((blocks * at::div(at::full_like(peaks, 127), peaks)).round() * (peaks / 127)).flatten(-2);
}

Tensor packed(const CompressedWeight& compressed) {
  Tensor weight = at::empty(compressed.shape);
  pack(weight, compressed);
  return weight;
}

void expect_products(const CompressedWeight& compressed, const std::string& kernel) {
  SCOPED_TRACE(kernel);
  EXPECT_THAT(kernel_for(compressed), ::testing::EndsWith(kernel));
  const Tensor weight = packed(compressed);
  const Tensor values = compressed.dequantize();
  const CompressedWeight again = source_of(weight)->packed->unpack();
  EXPECT_TRUE(again.values.equal(compressed.values));
  EXPECT_TRUE(dense(weight).equal(values));
  const Tensor bias = at::randn({values.size(0)});
  for (const int threads : {1, 2, 5}) {
    at::set_num_threads(threads);
    for (const int64_t count : {1, 3, 140}) {
      const Tensor x = at::randn({count, values.size(1)});
      Tensor read =
          compressed.input_thresholds.defined() ? x * x.abs().ge(compressed.input_thresholds) : x;
      if (kernel.starts_with("int8"))
        read = rounded_inputs(read, kernel.at(std::strlen("int8_w")) - '0');
      const Tensor expected = at::linear(read, values, bias);
      EXPECT_TRUE(close(at::linear(x, weight, bias), expected)) << threads << " threads, " << count;
      EXPECT_TRUE(close(at::linear(x, weight.slice(0, 45, 400), bias.slice(0, 45, 400)),
                        expected.slice(1, 45, 400)));
    }
  }
}

TEST_F(CpuKernels, EachWidthStaysItsSizeInMemory) {
  const Tensor values = at::randn({448, 96});
  for (int bits = 2; bits <= 8; ++bits) {
    const CompressedWeight compressed = quantize_to_nearest(values, {0, 1}, {.bits = bits});
    EXPECT_EQ(resident_bytes_of(compressed), compressed.bytes());
    expect_products(compressed, "int8_w" + std::to_string(bits));
  }
}

TEST_F(CpuKernels, TwoOfFourHoldsOnlyTheKeptCells) {
  const Tensor values = at::randn({448, 96});
  const Tensor kept = to_bitmask(at::rand({448, 24, 4}).argsort().lt(2).flatten(1));
  const auto pruned = [&](const CompressedWeight& whole) {
    return encode(whole, kept, {Encoding::Kind::kNm, {2, 4}});
  };
  const CompressedWeight nibbles = pruned(quantize_to_nearest(values, {0, 1}, {.bits = 4}));
  EXPECT_EQ(resident_bytes_of(nibbles), nibbles.bytes());
  expect_products(nibbles, "int8_w4_2of4");
  expect_products(pruned(quantize_to_nearest(values, {0, 1}, {Grid::kZeroPoint, 7})),
                  "int8_w8_2of4");
  expect_products(pruned(quantize_to_nearest(values, {0, 1}, {.bits = 3})), "int8_w3");
  expect_products(pruned(float_weight(values.to(at::kBFloat16))), "f32_bf16_2of4");
}

TEST_F(CpuKernels, ThresholdsSkipColumnsWhereTheyAreLong) {
  const auto thresholded = [](CompressedWeight weight) {
    weight.input_thresholds = at::tensor({0.7F});
    return weight;
  };
  const Tensor values = at::randn({800, 160});
  expect_products(thresholded(float_weight(values)), "f32_f32_skipping");
  expect_products(thresholded(quantize_to_nearest(values, {0, 1}, {Grid::kZeroPoint, 4, 64})),
                  "int8_w4_skipping");
  expect_products(thresholded(quantize_to_nearest(values, {0, 1}, {.bits = 8})),
                  "int8_w8_skipping");
  expect_products(thresholded(quantize_to_nearest(values.slice(0, 0, 400), {0, 1}, {.bits = 4})),
                  "int8_w4");
}

TEST_F(CpuKernels, ANarrowTableLiesByRowAndStillMultiplies) {
  const Tensor values = at::randn({4100, 64});
  expect_products(quantize_to_nearest(values, {0, 1}, {Grid::kZeroPoint, 5}), "int8_w5_rows");
  expect_products(float_weight(values.to(at::kHalf)), "f32_f16_rows");
}

TEST_F(CpuKernels, AWideVocabularyOfFloatsLiesByRow) {
  expect_products(float_weight(at::randn({20'010, 272}).to(at::kHalf)), "f32_f16_rows");
}

TEST_F(CpuKernels, OnlyFreedResultsAreReused) {
  Tensor first = empty_output({1 << 18}).fill_(1);
  const void* const memory = first.data_ptr();
  const Tensor second = empty_output({1 << 18}).fill_(2);
  EXPECT_EQ(first.sum().item<int64_t>(), 1 << 18);
  first.reset();
  const Tensor third = empty_output({1 << 9, 1 << 9}).fill_(3);
  EXPECT_EQ(third.data_ptr(), memory);
  release_spare_outputs();
  EXPECT_TRUE(third.resize_({1 << 21}).slice(0, 0, 1 << 18).equal(second + 1));
}

TEST_F(CpuKernels, ThreadsShareATallWeight) {
  expect_products(quantize_to_nearest(at::randn({5000, 1024}), {0, 1}, {.bits = 4}), "int8_w4");
}

TEST_F(CpuKernels, ConvolutionsOfEveryGeometry) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the cases must repeat.
  std::mt19937 random(1);
  const auto one_of = [&](std::initializer_list<int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t rank = one_of({1, 2, 2, 3});
    const bool is_depthwise = trial % 4 == 0;
    const int64_t groups = is_depthwise ? one_of({2, 40, 64}) : one_of({1, 1, 3, 19});
    std::vector<int64_t> shape = {groups * (is_depthwise ? 1 : one_of({4, 5, 8, 16, 24, 33})),
                                  is_depthwise ? 1 : one_of({3, 20, 32, 64})};
    std::vector<int64_t> sizes = {one_of({1, 2}), groups * shape[1]};
    std::vector<int64_t> stride;
    std::vector<int64_t> padding;
    std::vector<int64_t> dilation;
    for (int64_t axis = 0; axis < rank; ++axis) {
      shape.push_back(one_of({1, 1, 2, 3}));
      sizes.push_back(one_of({5, 6, 9}));
      stride.push_back(one_of({1, 1, 2}));
      padding.push_back(one_of({0, 0, 1, 3}));
      dilation.push_back(one_of({1, 1, 2}));
    }
    const bool is_short = c10::multiply_integers(at::IntArrayRef(shape).slice(1)) <= 256;
    if (!is_short) shape[0] = std::max(shape[0], 16 * groups);
    const bool has_narrow_groups = groups > 1 && is_short && shape[0] < 32 * groups;
    CompressedWeight compressed =
        quantize_to_nearest(at::randn(shape), matrix_axes(rank + 2, 0), {.bits = 8});
    const Tensor x = at::randn(sizes);
    Tensor read = x;
    if (trial % 3 == 0) {
      compressed.input_range = {8, 0x1p-5F, 100};
      read = (x * 32).round().clamp(-100, 155) / 32;
    } else if (has_narrow_groups) {
      read = x;
    } else if (shape[1] % 32 == 0) {
      read = rounded_inputs(x.movedim(1, -1)).movedim(-1, 1);
    } else if (!is_depthwise) {
      compressed.activations = Activations::kFloat;
    }
    const Tensor weight = packed(compressed);
    const Tensor bias = at::randn({shape[0]});
    const auto convolve = [&](const Tensor& image, const Tensor& w) {
      return at::convolution(image, w, bias, stride, padding, dilation, false, 0, groups);
    };
    const Tensor expected = convolve(read, compressed.dequantize());
    const Tensor actual = convolve(x, weight);
    ASSERT_TRUE(close(actual, expected, 1e-4)) << "trial " << trial << ", " << weight.sizes();
    ASSERT_TRUE(actual.is_contiguous());
    ASSERT_TRUE(close(convolve(x.movedim(1, -1).contiguous().movedim(-1, 1), weight), actual));
    ASSERT_EQ(calls_of(weight).fused, 2);
  }
}

TEST_F(CpuKernels, AFirstLayerRoundsItsWindows) {
  const CompressedWeight compressed =
      quantize_to_nearest(at::randn({40, 3, 7, 7}), matrix_axes(4, 0), {.bits = 8});
  const Tensor x = at::randn({1, 3, 70, 70});
  const Tensor windows =
      at::constant_pad_nd(patches_of(x, {7, 7}, {{2, 2}, {3, 3}, {1, 1}}).flatten(3), {0, 13});
  const Tensor expected = at::linear(rounded_inputs(windows).slice(-1, 0, 147),
                                     to_matrix(compressed.dequantize(), compressed.axes));
  EXPECT_TRUE(close(at::conv2d(x, packed(compressed), {}, 2, 3), expected.movedim(-1, 1)));
}

TEST_F(CpuKernels, AKernelLargerThanItsInputGetsLibTorchsError) {
  const Tensor weight = at::randn({4, 2, 5, 5});
  pack_at(weight, 8);
  EXPECT_THROW(at::conv2d(at::ones({1, 2, 4, 9}), weight), c10::Error);
}

}  // namespace
}  // namespace torchsmash::testing
