// Every kernel against double precision, element by element, on the emulator and on a GPU.
#include <gmock/gmock.h>

#include "kernels/cuda/emulator/emulator.h"
#include "tests/cuda/weights.h"

namespace torchsmash::kernels::cuda::testing {
namespace {

using ::testing::AssertionResult;
using enum Levels;
using enum Type;

constexpr int kRow = 1 << 20;

double half_ulp(Type type) { return type == kF16 ? 0x1p-11 : type == kBf16 ? 0x1p-8 : 0x1p-24; }

AssertionResult within(const Values& actual, const Values& expected, const Values& bounds) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual.at(i) - expected[i]) <= bounds[i]))
      return ::testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

TiledWeight tiled(const Device& device, Arena& arena, const TestWeight& weight) {
  const TileLayout layout = tile_layout_for(weight.stored).value();
  const TiledWeight result = {layout, arena.scratch(layout.bytes())};
  device.kernels.tile(device.target, weight.stored, result);
  return result;
}

struct Trial {
  Recipe recipe;
  int rows = 40;
  int columns = 300;
  int inputs = 1;
  Type type = kF16;
  bool is_exact = true;
  int begin = 0;
  std::optional<Schedule> schedule = {};  ///< By default the best.
};

/// `change` gets the tiles before the product does.
AssertionResult multiplies(const Device& device, Random& random, const Trial& t,
                           const std::function<void(const TiledWeight&)>& change = {}) {
  Arena arena(device);
  const TestWeight weight(arena, random, t.recipe, t.rows, t.columns, t.is_exact);
  const int width = padded_width(t.columns);
  const int end = t.begin == 0 ? t.rows : t.rows - 1;
  const int outputs = end - t.begin;
  Values x(t.inputs * width);
  for (size_t i = 0; i < x.size(); ++i)
    x[i] = static_cast<int>(i % width) < t.columns ? random.number(t.is_exact, t.type) : 0;
  Values bias(random.below(2) * outputs);
  for (double& value : bias) value = random.number(t.is_exact, t.type);
  const Type out = t.is_exact ? kF32 : t.type;
  Product product = {tiled(device, arena, weight),
                     t.begin,
                     end,
                     upload_floats(arena, x, t.type),
                     t.inputs,
                     upload_floats(arena, bias, t.type),
                     {arena.scratch(t.inputs * outputs * size_of(out)), out}};
  product.schedule = t.schedule.value_or(best_schedule(device.target, product));
  product.partials =
      arena.upload(std::vector<float>(product.schedule.splits * t.inputs * outputs, NAN));
  if (change) change(product.weight);
  device.kernels.multiply(device.target, product);

  Values expected;
  Values bounds;
  for (int i = 0; i < t.inputs * outputs; ++i) {
    double sum = bias.empty() ? 0 : bias[i % outputs];
    double size = 0;
    for (int k = 0; k < t.columns; ++k) {
      const int at = (t.begin + i % outputs) * t.columns + k;
      sum += x[i / outputs * width + k] * weight.values[at];
      size += std::pow(x[i / outputs * width + k] * weight.sizes[at], 2);
    }
    expected.push_back(sum);
    // Each weight is rounded twice at most, and those errors add up as random ones do.
    bounds.push_back(t.is_exact ? 0 : half_ulp(t.type) * (std::abs(sum) + 4 * std::sqrt(size)));
  }
  return within(download_floats(arena, product.y, expected.size()), expected, bounds);
}

const std::vector<Recipe> kFused = {{4, 32},
                                    {4, 128, kZeroPoints},
                                    {4, 64, kOffsets},
                                    {3, 256, kZeroPoints},
                                    {2, kRow},
                                    {4, 32, kZeroPoints, 1, 4},
                                    {8, 32, kZeroPoints},
                                    {8, 128, kOffsets},
                                    {5, kRow},
                                    {8, 64, kSymmetric, 2, 4},
                                    {4, 128, kSymmetric, 2, 4},
                                    {4, 32, kOffsets, 2, 4},
                                    {3, 64, kZeroPoints, 2, 4},
                                    {16, 0, kSymmetric, 2, 4, kF16},
                                    {16, 0, kSymmetric, 2, 4, kBf16},
                                    {5, 32, kZeroPoints},
                                    {5, 64, kOffsets},
                                    {7, 256}};

class CudaKernels : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    std::string reason;
    device = GetParam() == "Model" ? &model_device() : gpu_device(reason);
    if (device == nullptr) GTEST_SKIP() << reason;
  }

  /// Some rows by their indices, and all but the first as a range.
  void expect_decoding(const Recipe& recipe, int rows, int columns, bool is_range) {
    Arena arena(*device);
    const TestWeight weight(arena, random, recipe, rows, columns, false);
    const auto type = static_cast<Type>(random.below(3));
    std::vector<int64_t> indices = {rows - 1, 0, random.below(rows), 0};
    if (is_range) {
      indices.resize(rows - 1);
      std::iota(indices.begin(), indices.end(), 1);
    }
    Values expected;
    Values bounds;
    for (size_t i = 0; i < indices.size() * columns; ++i) {
      const size_t at = indices[i / columns] * columns + i % columns;
      expected.push_back(weight.values[at]);
      const double least = type == kF16 && weight.sizes[at] > 0 ? 0x1p-25 : 0;
      bounds.push_back(half_ulp(type) * std::abs(weight.values[at]) + 0x1p-22 * weight.sizes[at] +
                       least);
    }
    for (const bool from_tiles : {false, true}) {
      if (from_tiles && !tile_layout_for(weight.stored)) return;
      const Lookup lookup = {is_range ? nullptr : arena.upload(indices),
                             1,
                             static_cast<int>(indices.size()),
                             {arena.scratch(expected.size() * size_of(type)), type}};
      from_tiles
          ? device->kernels.decode_tiled(device->target, tiled(*device, arena, weight), lookup)
          : device->kernels.decode_stored(device->target, weight.stored, lookup);
      EXPECT_TRUE(within(download_floats(arena, lookup.out, expected.size()), expected, bounds))
          << recipe.bits << " bits, " << recipe.kept << " of " << recipe.run << ", " << rows
          << " x " << columns << ", tiles " << from_tiles;
    }
  }

  int most_octets() const { return device->target.is_hopper ? 16 : 4; }

  const Device* device = nullptr;
  Random random{1};
};

TEST_P(CudaKernels, DecodeEveryFormat) {
  for (const auto& [kept, run] : {std::pair(0, 0), {40, 0}, {2, 4}, {1, 2}, {3, 8}, {5, 16}}) {
    for (const auto& [bits, type] : {std::pair(16, kF16), {16, kBf16}, {32, kF32}})
      expect_decoding({bits, 0, kSymmetric, kept, run, type}, 3, 1 + random.below(600), bits == 32);
    for (int bits = 2; bits <= 8; ++bits) {
      for (const Levels levels : {kSymmetric, kZeroPoints, kOffsets, kCodebook}) {
        if (levels == kCodebook && bits != 4) continue;
        const int group = std::array{1, 7, 32, 48, 64, 128, kRow}.at(random.below(7));
        expect_decoding({bits, group, levels, kept, run, random.below(4) == 0 ? kF32 : kF16},
                        2 + random.below(4), 1 + random.below(600), random.below(2) == 0);
      }
    }
  }
  for (const Recipe& recipe : kFused) {
    expect_decoding(recipe, 67, 261, true);
    expect_decoding(recipe, 67, 264, true);
    expect_decoding(recipe, 3, 1100, false);
  }
}

TEST_P(CudaKernels, MultiplyEveryFormatOnRaggedShapes) {
  for (size_t i = 0; i < kFused.size(); ++i) {
    for (const Type type : {kF16, kBf16}) {
      for (int octets = 1; octets <= most_octets(); octets *= 2) {
        Trial trial{kFused[i],
                    1 + random.below(80),
                    1 + random.below(octets < 8 ? 600 : 260),
                    8 * octets - random.below(8),
                    type,
                    random.below(3) > 0};
        if (trial.rows > 2 && random.below(3) == 0) trial.begin = random.below(trial.rows - 1);
        trial.schedule = {octets, octets < 4 ? 4 : 8, 1, least_stages(octets)};
        EXPECT_TRUE(multiplies(*device, random, trial))
            << "recipe " << i << ", " << trial.rows << " x " << trial.columns << ", "
            << trial.inputs << " inputs";
      }
    }
  }
}

TEST_P(CudaKernels, MultiplyWithEverySchedule) {
  constexpr std::array kRecipes = {1, 6, 10, 13, 15};
  int turn = 0;
  for (int octets = 1; octets <= most_octets(); octets *= 2) {
    for (int bands = least_bands(octets); bands <= kWarps; bands *= 2) {
      for (int stages = least_stages(octets); stages <= kMaxStages; ++stages, ++turn) {
        const Schedule schedule = {octets, bands, stages == least_stages(octets) ? 3 : 1, stages};
        // There are two blocks of rows, which go round the ring of stages.
        const Trial trial = {kFused[kRecipes.at(turn % kRecipes.size())],
                             kBandRows * bands + 35,
                             128 * schedule.slices() * stages + 70,
                             schedule.splits > 1 ? schedule.inputs() + 1 : schedule.inputs() - 3,
                             turn % 2 == 0 ? kF16 : kBf16,
                             true,
                             33,
                             schedule};
        Arena arena(*device);
        const TestWeight like(arena, random, trial.recipe, 1, trial.columns, true);
        if (schedule.shared_bytes(*tile_layout_for(like.stored)) > device->target.shared_bytes)
          continue;
        EXPECT_TRUE(multiplies(*device, random, trial)) << octets << ' ' << bands << ' ' << stages;
      }
    }
  }
}

TEST_P(CudaKernels, MultiplyFromOneTo300Inputs) {
  for (const int inputs : {1, 2, 8, 9, 16, 17, 33, 64, 65, 128, 129, 257, 300}) {
    const size_t i = random.below(static_cast<int>(kFused.size()));
    EXPECT_TRUE(multiplies(*device, random, {kFused[i], 70, 200, inputs})) << inputs << ' ' << i;
  }
  for (const Recipe& recipe : kFused) EXPECT_TRUE(multiplies(*device, random, {recipe, 1, 1, 1}));
}

TEST_P(CudaKernels, TransformInputs) {
  for (const int rotation : {0, 2, 128, 1024, kMaxRotation}) {
    const int channels = rotation == 0 ? 37 : rotation * (rotation < 1024 ? 3 : 1);
    const int count = channels * (rotation < 1024 ? 5 : 1);
    const auto type = static_cast<Type>(random.below(3));
    Arena arena(*device);
    Values x(count);
    for (double& value : x) value = random.number(false, type);
    std::vector<float> thresholds(channels);
    std::vector<float> scales(channels);
    for (float& value : thresholds) value = static_cast<float>(random.below(3));
    for (float& value : scales) value = static_cast<float>(random.number(false, kF16));
    const int block = std::max(rotation, 1);
    Values expected(count);
    for (int i = 0; i < count; ++i) {
      for (int j = i - i % block; j < i - i % block + block; ++j) {
        const int sign = std::popcount(static_cast<unsigned>(i & j) % block) % 2 == 0 ? 1 : -1;
        if (std::abs(x[j]) >= thresholds[j % channels])
          expected[i] += sign * x[j] * scales[j % channels] / std::sqrt(block);
      }
    }
    Transform transform = {
        upload_floats(arena, x, type),        {arena.scratch(4 * x.size()), kF32}, count,
        {arena.upload(thresholds), channels}, {arena.upload(scales), channels},    rotation};
    device->kernels.transform(device->target, transform);
    const Values mixed = download_floats(arena, transform.out, count);
    EXPECT_TRUE(within(mixed, expected, Values(count, 1e-5))) << rotation;

    transform.step = 0.5;
    transform.low = -3;
    transform.high = 4;
    transform.out.type = kBf16;
    device->kernels.transform(device->target, transform);
    for (int i = 0; i < count; ++i)
      expected[i] = std::clamp(std::rint(2 * mixed[i]) / 2, -1.5, 2.0);
    EXPECT_EQ(download_floats(arena, transform.out, count), expected) << rotation;
  }
}

TEST_P(CudaKernels, SelectTwoOfFourAndPackThem) {
  for (const auto& [columns, type] : {std::pair(1, kF16), {6, kF32}, {67, kBf16}, {2100, kF16}}) {
    constexpr int kRows = 3;
    Arena arena(*device);
    Values weight(kRows * columns);
    for (double& value : weight) value = random.number(/*is_whole=*/random.below(2) == 0, type);
    Values expected = weight;
    std::vector<uint8_t> kept(weight.size());
    for (int first = 0; first < kRows * columns; first += std::min(4, columns - first % columns)) {
      std::vector<int> run(std::min(4, columns - first % columns));
      std::iota(run.begin(), run.end(), first);
      std::ranges::stable_sort(run, {}, [&](int i) { return std::abs(weight[i]); });
      for (size_t i = 0; i < run.size(); ++i)
        expected[run[i]] *= kept[run[i]] = i + 2 >= run.size() ? 1 : 0;
    }
    const Selection selection = {upload_floats(arena, weight, type),
                                 kRows,
                                 columns,
                                 arena.upload(std::vector<uint8_t>(kept.size(), 9)),
                                 arena.scratch(kRows * 2 * ceil_div(columns, 4) * size_of(type)),
                                 arena.upload(std::vector<uint8_t>(kRows * ceil_div(columns, 8)))};
    device->kernels.select_2of4(device->target, selection);
    EXPECT_EQ(arena.download<uint8_t>(selection.kept, kept.size()), kept);
    const Lookup all = {.count = kRows, .out = {arena.scratch(4 * weight.size()), kF32}};
    device->kernels.decode_stored(device->target,
                                  {.rows = kRows,
                                   .columns = columns,
                                   .bits = 8 * size_of(type),
                                   .values = {selection.values, type},
                                   .positions = selection.positions,
                                   .kept = 2,
                                   .run = 4},
                                  all);
    EXPECT_EQ(download_floats(arena, all.out, weight.size()), expected);
  }
}

TEST_P(CudaKernels, TwoSwappedNibblesOfMetadataAreNoticed) {
  const auto swap_nibbles = [&](const TiledWeight& weight) {
    std::byte* const places = weight.data + weight.layout.shape().value_bytes;
    for (uint8_t i = 0, both = 0; both % 17 == 0; ++i) {  // Until the two differ.
      device->download(&both, places + i, 1);
      both = std::rotl(both, 4);
      device->upload(places + i, &both, 1);
    }
  };
  for (const size_t i : {10, 13})
    EXPECT_FALSE(multiplies(*device, random, {kFused[i], 32, 128, 8}, swap_nibbles));
}

INSTANTIATE_TEST_SUITE_P(On, CudaKernels, ::testing::Values("Model", "Gpu"),
                         [](const auto& test) { return test.param; });

TEST(Emulator, NoticesEachMissingBarrierOfTheProduct) {
  Random random(2);
  const Trial trial = {kFused[0], 64, 2560, 8, kF16, true, 0, Schedule{1, 2, 1, 4}};
  ASSERT_TRUE(multiplies(model_device(), random, trial));
  const int barriers = emulator::barriers_met();
  EXPECT_EQ(barriers, 5 + 2);
  for (int i = 0; i < barriers; ++i) {
    emulator::skip_barrier(i);
    EXPECT_THROW(std::ignore = multiplies(model_device(), random, trial), emulator::Fault) << i;
  }
  emulator::skip_barrier(-1);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda::testing
