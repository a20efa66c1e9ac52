#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using RtnTest = Seeded;
using HalfTest = Seeded;

struct Result {
  Tensor values;
  WeightReport report;
};

Result compress(const Tensor& weight, const SmashConfig& config) {
  nn::Linear layer(nn::LinearOptions(weight.size(1), weight.size(0)).bias(false));
  layer->weight.set_data(weight.clone());
  const WeightReport report = smash(layer, config).report()["weight"];
  return {dense(layer->weight), report};
}

Result compress(const Tensor& weight, std::string_view algorithm) {
  return compress(weight, SmashConfig().add(algorithm));
}

TEST_F(RtnTest, EachValueIsWithinHalfAStepAndZerosAreExact) {
  const Tensor weight = (at::randn({9, 150}) + 0.3) * at::rand({9, 1}) * (at::rand({9, 150}) > 0.2);
  for (int bits = 2; bits <= 8; ++bits) {
    for (const int64_t size : {7, 32, 128, 4096}) {
      for (const bool symmetric : {true, false}) {
        const Tensor values =
            compress(weight, SmashConfig().add(
                                 Rtn{.bits = bits, .group_size = size, .symmetric = symmetric}))
                .values;
        EXPECT_TRUE(values.masked_select(weight == 0).eq(0).all().item<bool>());
        for (int64_t begin = 0; begin < 150; begin += size) {
          const Tensor group = weight.slice(1, begin, begin + size);
          const Tensor peak = group.abs().amax(1, true);
          const Tensor step = symmetric
                                  ? peak / (1 << (bits - 1)) * (bits == 8 ? 1.06 : 1)
                                  : (group.amax(1, true).relu() + (-group).amax(1, true).relu()) /
                                        ((1 << bits) - 1);
          // The symmetric grid is one level short on the side away from the peak.
          const Tensor steps =
              symmetric ? at::where(group.abs() > peak - step, 1.0, 0.5) : at::full({}, 0.5);
          const Tensor error = (values.slice(1, begin, begin + size) - group).abs();
          EXPECT_TRUE((error <= steps * step + 1e-3 * peak).all().item<bool>())
              << bits << " " << size;
        }
      }
    }
  }
}

TEST_F(RtnTest, EightBitsLoseLessThanGgmlsFormatOfTheSameSize) {
  const Tensor weight = at::randn({64, 256});
  const auto error = [&](std::string_view algorithm) {
    return (compress(weight, algorithm).values - weight).square().sum().item<double>();
  };
  EXPECT_LT(error("rtn:bits=8"), 0.8 * error("rtn:format=q8_0"));
}

TEST_F(RtnTest, ReportsTrueBits) {
  const Tensor weight = at::randn({64, 256});
  const auto expect = [&](std::string_view algorithm, std::string_view format, double bits) {
    const WeightReport report = compress(weight, algorithm).report;
    EXPECT_EQ(report.format, format);
    EXPECT_DOUBLE_EQ(report.bits(), bits) << algorithm;
  };
  expect("rtn:format=q4_0", "q4_0", 4.5);
  expect("rtn:format=q8_0", "q8_0", 8.5);
  expect("rtn:bits=3,group_size=64", "int3-g64", 3.25);
  expect("rtn:symmetric=false", "int4-g32-zp", 4.625);
  expect("rtn:bits=8,group_size=row", "int8-g256", 8.0625);
  expect("rtn:codebook=nf4,group_size=64", "nf4-g64", 4.25 + 512.0 / (64 * 256));
  expect("half:dtype=bf16", "bf16", 16);
}

TEST_F(RtnTest, AShortLastGroupIsNoSubstituteAndItsBitsAreKnownWithoutData) {
  nn::Module net;
  net.register_module("wide", nn::Linear(576, 8));
  net.register_module("odd", nn::Linear(129, 3));
  net.register_module("single", nn::Linear(1, 1));
  net.register_module("conv", nn::Conv2d(3, 8, 3));
  const SmashConfig config = SmashConfig().add("rtn:group_size=128").set_strict(true);
  const SmashReport planned = preview(net, config);
  const SmashReport report = smash(net, config).report();
  for (const auto& [name, columns, groups] : {std::tuple("wide.weight", 576, 5),
                                              {"odd.weight", 129, 2},
                                              {"single.weight", 1, 1},
                                              {"conv.weight", 27, 1}}) {
    SCOPED_TRACE(name);
    EXPECT_EQ(report[name].algorithm, "rtn");
    EXPECT_EQ(source_of(net.named_parameters()[name])->packed->unpack().scales.size(1), groups);
    // A row has whole bytes of codes, and an f16 scale for each group.
    const int row_bytes = (columns + 1) / 2 + 2 * groups;
    EXPECT_DOUBLE_EQ(planned[name].bits(), 8.0 * row_bytes / columns);
    EXPECT_EQ(report[name].bytes, planned[name].bytes);
  }
}

TEST_F(RtnTest, CodebooksTakeTheNearestLevelAndBeatEvenLevelsOnNormalWeights) {
  const Tensor weight = at::randn({16, 256});
  const auto error = [&](std::string_view algorithm) {
    return (compress(weight, algorithm).values - weight).norm().item<double>();
  };
  EXPECT_LT(error("rtn:codebook=nf4,group_size=128"), error("rtn:group_size=128"));
  EXPECT_LT(error("rtn:codebook=iq4_nl"), error("rtn"));
  for (const Grid grid : {Grid::kNf4, Grid::kIq4Nl}) {
    const CompressedWeight compressed = quantize_to_nearest(weight, {0, 1}, {grid, 4, 256});
    const Tensor levels = (compressed.scales.to(at::kFloat) * compressed.codebook).unsqueeze(1);
    const Tensor least = (levels - weight.unsqueeze(2)).abs().amin(2);
    EXPECT_TRUE(close((compressed.dequantize() - weight).abs(), least));
  }
}

TEST_F(RtnTest, ScalesWidenWhereF16CannotHoldThem) {
  for (const double size : {1e7, 1e-8}) {
    const Tensor weight = at::randn({4, 64}) * size;
    const Result result = compress(weight, "rtn:bits=8");
    EXPECT_EQ(result.report.format, "int8-g32-f32");
    EXPECT_TRUE(close(result.values, weight, 0.01));
  }
  const Tensor uneven = at::randn({2, 64}) * at::tensor({1.0F, 1e-6F}).unsqueeze(1);
  EXPECT_TRUE(close(compress(uneven, "rtn:bits=8").values[1], uneven[1], 0.01));
  const Tensor huge = at::randn({4, 64}) * 1e7;
  EXPECT_THAT(compress(huge, "rtn:format=q4_0").report.remark, HasSubstr("f32 scales"));
  EXPECT_THAT(
      error_of([&] { compress(huge, SmashConfig().add("rtn:format=q4_0").set_strict(true)); }),
      AllOf(HasSubstr("strict"), HasSubstr("f32 scales")));
}

TEST_F(RtnTest, ConstantAndTinyWeightsWork) {
  for (const Tensor& weight :
       {at::zeros({3, 40}), at::full({3, 40}, -2.5), at::full({1, 1}, 0.75)}) {
    EXPECT_TRUE(close(compress(weight, "rtn").values, weight, 1e-3));
    if (weight.numel() > 1) {
      EXPECT_TRUE(close(compress(weight, "rtn:symmetric=false").values, weight, 1e-3));
    }
  }
}

TEST_F(HalfTest, GivesLibTorchsRounding) {
  const Tensor weight = at::randn({5, 33});
  EXPECT_TRUE(compress(weight, SmashConfig().add(Half{}))
                  .values.equal(weight.to(at::kHalf).to(at::kFloat)));
  EXPECT_TRUE(compress(weight, SmashConfig().add(Half{.dtype = Half::Type::kBFloat16}))
                  .values.equal(weight.to(at::kBFloat16).to(at::kFloat)));
}

TEST_F(HalfTest, SaysWhyItCannotHelp) {
  EXPECT_THAT(error_of([] { compress(at::full({2, 2}, 1e5), "half"); }),
              HasSubstr("too large for f16"));
  EXPECT_THAT(error_of([] { compress(at::ones({2, 2}, at::kBFloat16), "half"); }),
              HasSubstr("no smaller than bf16"));
}

}  // namespace
}  // namespace torchsmash::testing
