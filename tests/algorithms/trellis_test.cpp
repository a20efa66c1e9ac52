#include "tests/support/calibrated.h"
#include "torchsmash/algorithms/common/trellis_writer.h"

namespace torchsmash::testing {
namespace {

using Trellis = Seeded;

double decibels(const Tensor& actual, const Tensor& expected) {
  return -20 * std::log10(relative_error(actual, expected));
}

// The best scalar quantizers reach 9.3, 14.6, 20.2 and 26.0 dB.
TEST_F(Trellis, BeatsEveryScalarQuantizerAtItsOwnWidth) {
  const Tensor values = at::randn({300, 256});
  for (const auto& [bits, least] : {std::pair(2, 10.8), {3, 16.8}, {4, 22.7}, {5, 28.0}}) {
    const nn::Linear layer = linear_of(values);
    const SmashReport report =
        smash(layer, SmashConfig().add(fmt::format("rtn:codebook=trellis,bits={}", bits))).report();
    EXPECT_GT(decibels(dense(layer->weight), values), least) << bits;
    EXPECT_TRUE(close(stored(layer->weight).dequantize(), dense(layer->weight)));
    EXPECT_EQ(report["weight"].format, fmt::format("trellis{}-g256", bits));
    EXPECT_LT(report.bits(), bits + 0.08);
    EXPECT_LT(report.resident_bytes(), 320 * (32 * bits + 3));  // The rows fill ten panels.
  }
}

TEST_F(Trellis, SmallAndZeroRowsKeepTheirPrecision) {
  const Tensor values = at::randn({64, 512}) * at::logspace(-12, 12, 64).unsqueeze(1);
  values[7] = 0;
  const Tensor result = quantize_rtn(values, {Grid::kTrellis, 4, 512}).dequantize();
  EXPECT_FALSE(result[7].any().item<bool>());
  for (int row = 8; row < 64; ++row) EXPECT_GT(decibels(result[row], values[row]), 20) << row;
}

TEST_F(Trellis, AnOutlierWidensItsRowsScale) {
  const Tensor values = at::randn({64, 512});
  values.diagonal().fill_(20);
  EXPECT_GT(decibels(quantize_rtn(values, {Grid::kTrellis, 5, 512}).dequantize(), values), 15);
}

TEST_F(Trellis, AColumnOfOutliersGetsARemarkUnlessItIsRotated) {
  const Tensor values = at::randn({256, 512});
  values.select(1, 3).mul_(80);
  const auto remark = [&](SmashConfig config) {
    config.add("rtn:codebook=trellis,bits=3");
    return smash(linear_of(values), config).report()["weight"].remark;
  };
  EXPECT_THAT(remark({}), HasSubstr("do not suit a trellis"));
  EXPECT_THAT(remark(SmashConfig().add("hadamard")), ::testing::Not(HasSubstr("trellis")));
}

TEST_F(Trellis, FewRowsGetPlainCodes) {
  const Tensor values = at::randn({2, 4096});
  const nn::Linear layer = linear_of(values);
  smash(layer, SmashConfig().add("rtn:codebook=trellis"));
  EXPECT_GT(decibels(dense(layer->weight), values), 18.8);  // A trellis has 18 dB.
}

TEST_F(Trellis, ErrorMovesToTheRowsThatMatterLess) {
  const Tensor values = at::randn({256, 200});
  const Tensor importance = at::tensor({10.0F, 1.0F}).repeat({128});
  const auto loss = [&](const Tensor& known) {
    TrellisWriter writer(values, {Grid::kTrellis, 3, 200}, known);
    const Tensor columns = values.t().contiguous();
    for (int64_t i = 0; i < 200; ++i) writer.put({0, 256}, i, {columns[i].data_ptr<float>(), 256});
    EXPECT_TRUE(close(writer.finish().dequantize(), columns.t()));
    return (columns.t() - values).square().sum(1).dot(importance).item<double>();
  };
  EXPECT_LT(loss(importance), 0.8 * loss({}));
}

TEST_F(Trellis, ErrorFeedbackAddsToIt) {
  const auto linear = [] { return nn::Linear(96, 300); };
  const auto convolution = [] { return nn::Conv1d(nn::Conv1dOptions(96, 40, 3).groups(2)); };
  const auto check = [](const auto& make, const Tensor& x) {
    const auto error = [&](const std::string& quantizer) {
      return held_out_error(make, {"hadamard", quantizer + ",bits=3,group_size=row"}, x);
    };
    const double both = error("gptq:codebook=trellis");
    EXPECT_LT(both, 0.6 * error("rtn:codebook=trellis"));
    EXPECT_LT(both, 0.85 * error("gptq:codebook=none"));
  };
  check(linear, correlated(4000, 96));
  check(convolution, correlated(4000, 96).view({200, 20, 96}).mT().contiguous());
}

TEST_F(Trellis, LookupsGiveTheStoredRows) {
  nn::Embedding table(3000, 40);
  smash(table, SmashConfig().add("rtn:codebook=trellis,bits=2,group_size=16"));
  const Tensor ids = at::tensor({0, 1, 255, 256, 259, 260, 2999}, at::kLong);
  EXPECT_TRUE(close(table(ids), stored(table->weight).dequantize().index_select(0, ids)));
}

TEST_F(Trellis, APrunedWeightGetsPlainCodes) {
  const nn::Linear layer(64, 64);
  const SmashConfig config = SmashConfig().add("magnitude").add("rtn:codebook=trellis");
  EXPECT_THAT(error_of([&] { smash(layer, SmashConfig(config).set_strict(true)); }),
              HasSubstr("would fill in its zeros"));
  EXPECT_THAT(smash(layer, config).report()["weight"].format, HasSubstr("int4"));
  EXPECT_GE(zeros_of(layer->weight), 2048);
}

TEST_F(Trellis, BadOptionsAndTablesAreNamed) {
  EXPECT_THAT(error_of([] { SmashConfig().add("gptq:codebook=trellis,bits=6"); }),
              HasSubstr("2 to 5 bits"));
  CompressedWeight weight = quantize_rtn(at::randn({4, 32}), {Grid::kTrellis});
  const Tensor tables = weight.codebook;
  for (const Tensor& bad : {tables + 1, tables - 1, tables / 4}) {
    weight.codebook = bad;
    EXPECT_THAT(error_of([&] { weight.validate(); }), HasSubstr("whole numbers from -32 to 31"));
  }
  weight.codebook = tables[0];
  EXPECT_THAT(error_of([&] { weight.validate(); }), HasSubstr("shape"));
}

}  // namespace
}  // namespace torchsmash::testing
