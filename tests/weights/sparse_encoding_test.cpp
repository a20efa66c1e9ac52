#include "torchsmash/weights/format/sparse_encoding.h"

#include "tests/support/tensors.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/weights/format/bitmask.h"

namespace torchsmash::testing {
namespace {

using SparseEncoding = Seeded;

int64_t one_of(std::initializer_list<int64_t> values) {
  return values.begin()[at::randint(std::ssize(values), {}).item<int64_t>()];
}

Tensor random_nm(int64_t rows, int64_t columns, int64_t kept, int64_t run) {
  const int64_t runs = (columns + run - 1) / run;
  return at::rand({rows, runs, run}).argsort(2, false).lt(kept).flatten(1).slice(1, 0, columns);
}

CompressedWeight random_kind_of(const Tensor& matrix) {
  const auto bits = static_cast<int>(one_of({2, 3, 4, 7, 8}));
  const int64_t group = one_of({3, 16, 32, 999});
  switch (one_of({0, 1, 2, 3, 4, 5})) {
    case 0:
      return float_weight(
          matrix.to(std::array{at::kFloat, at::kHalf, at::kBFloat16}.at(one_of({0, 1, 2}))));
    case 1:
      return quantize_to_nearest(matrix, {0, 1}, {Grid::kSymmetric, bits, group});
    case 2:
      return quantize_to_nearest(matrix, {0, 1}, {Grid::kZeroPoint, bits, group});
    case 3:
      return quantize_to_nearest(matrix, {0, 1}, {Grid::kNf4, 4, group});
    case 4:
      return quantize_to_nearest(matrix, {0, 1}, {Grid::kIq4Nl, 4, group});
    default:
      return quantize_rows_min_max(matrix, bits);
  }
}

CompressedWeight smallest(const CompressedWeight& weight, const Tensor& keep) {
  return encode(weight, to_bitmask(keep),
                smallest_encoding(weight, to_bitmask(keep), Zeros::kPruned));
}

TEST_F(SparseEncoding, AnyValuesInAnyPatternAreExactSmallAndRun) {
  for (int trial = 0; trial < 600 && !HasFailure(); ++trial) {
    const int64_t rows = one_of({1, 5, 32, 70});
    const int64_t columns = one_of({1, 3, 10, 33, 64, 131});
    const int64_t run = one_of({2, 4, 4, 8, 16});
    const Tensor keep = trial % 2 == 0
                            ? at::rand({rows, columns}) * 100 < one_of({0, 10, 50, 97, 100})
                            : random_nm(rows, columns, std::min(one_of({1, 2, 3}), run - 1), run);
    CompressedWeight whole = random_kind_of(at::randn({rows, columns}) * keep);
    whole.activations = Activations::kFloat;
    const CompressedWeight sparse = smallest(whole, keep);
    SCOPED_TRACE(fmt::format("trial {}: {} x {} {}", trial, rows, columns, sparse.format()));
    const Tensor expected = whole.dequantize() * keep;
    EXPECT_TRUE(sparse.dequantize().equal(expected));
    EXPECT_TRUE(sparse.bytes() <= whole.bytes() || !whole.dequantize().equal(expected) ||
                whole.offsets.defined() || whole.codebook.defined());

    const Tensor weight = at::empty({rows, columns});
    pack(weight, sparse);
    EXPECT_TRUE(dense(weight).equal(expected));
    const Tensor x = at::randn({one_of({1, 6}), columns});
    EXPECT_TRUE(at::linear(x, weight).allclose(at::linear(x, expected), 1e-4, 1e-4));
    const CompressedWeight again = source_of(weight)->packed->unpack();
    for (const Part& part : kParts) {
      ASSERT_EQ((again.*part.tensor).defined(), (sparse.*part.tensor).defined()) << part.name;
      EXPECT_TRUE(!(again.*part.tensor).defined() ||
                  (again.*part.tensor).equal(sparse.*part.tensor))
          << part.name;
    }
  }
}

TEST_F(SparseEncoding, TakesTheSmallestThatKeepsZerosExact) {
  const auto format = [](Grid grid, const Tensor& keep) {
    return smallest(quantize_to_nearest(at::randn({64, 64}) * keep, {0, 1}, {grid}), keep).format();
  };
  const Tensor chance = at::rand({64, 64});
  EXPECT_EQ(format(Grid::kSymmetric, chance > 0.2), "q4_0");
  EXPECT_EQ(format(Grid::kSymmetric, chance > 0.3), "q4_0+bitmask");
  EXPECT_EQ(format(Grid::kIq4Nl, chance > 0.01), "iq4_nl-g32+bitmask");
  EXPECT_EQ(format(Grid::kIq4Nl, chance >= 0), "iq4_nl-g32");
  EXPECT_EQ(format(Grid::kIq4Nl, random_nm(64, 64, 2, 4)), "iq4_nl-g32+2:4");
  EXPECT_EQ(format(Grid::kSymmetric, random_nm(64, 64, 2, 8)), "q4_0+2:8");
  EXPECT_EQ(format(Grid::kSymmetric, random_nm(64, 64, 4, 8)), "q4_0+bitmask");
}

TEST_F(SparseEncoding, RefusesADamagedPattern) {
  const Tensor keep = random_nm(4, 8, 2, 4);
  const auto after = [&](const std::function<void(CompressedWeight&)>& change) {
    CompressedWeight weight = smallest(float_weight(at::randn({4, 8})), keep);
    change(weight);
    return error_of([&] { weight.validate(); });
  };
  EXPECT_THAT(after([](auto& weight) { weight.positions.fill_(0x55); }), HasSubstr("do not rise"));
  EXPECT_THAT(after([](auto& weight) { weight.pattern = {2, 5}; }), HasSubstr("2:5 is no pattern"));
  EXPECT_THAT(after([](auto& weight) { weight.pattern = {}; }), HasSubstr("0:0 is no pattern"));
  EXPECT_THAT(after([](auto& weight) { weight.positions.reset(); }),
              HasSubstr("positions are missing"));
  EXPECT_THAT(after([&](auto& weight) { weight.bitmask = to_bitmask(keep); }),
              HasSubstr("exclude each other"));
  EXPECT_THAT(after([](auto& weight) {
                weight.bitmask = std::exchange(weight.positions, Tensor()).fill_(255);
                weight.pattern = {};
              }),
              HasSubstr("values have shape [16], not [32]"));
}

}  // namespace
}  // namespace torchsmash::testing
