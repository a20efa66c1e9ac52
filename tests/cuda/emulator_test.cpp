// The emulator against worked examples and against a GPU, and the faults that it must find.
#include "kernels/cuda/emulator/emulator.h"

#include <gmock/gmock.h>

#include <fstream>
#include <iterator>
#include <random>

#include "kernels/cuda/emulator/instructions.h"
#include "tests/cuda/device.h"

namespace torchsmash::kernels::cuda::testing {
namespace {

namespace model = emulator;
using ::testing::HasSubstr;

const int kShared = model::shared_start();

/// Empty if two warps run `body` without one.
std::string fault_in(const std::function<void(int thread)>& body,
                     const Grid& grid = {.threads = 64, .shared_bytes = 1024}) {
  try {
    model::run_grid(model_device().target, grid, [&] { body(model::thread_x()); });
  } catch (const model::Fault& fault) {
    return fault.what();
  }
  return "";
}

TEST(Emulator, RoundsHalvesAsTheStandardDoes) {
  for (const Type type : {Type::kF16, Type::kBf16}) {
    for (uint32_t bits = 0; bits + 1 < (type == Type::kF16 ? 0x7C00U : 0x7F80U); ++bits) {
      const double low = model::from_half(bits, type);
      ASSERT_EQ(model::to_half(-low, type), bits | 0x8000U);
      ASSERT_EQ(model::to_half((low + model::from_half(bits + 1, type)) / 2, type),
                bits + bits % 2);
    }
  }
  EXPECT_EQ(model::from_half(0x6408, Type::kF16), 1032);
  EXPECT_EQ(model::from_half(0x0001, Type::kF16), 0x1p-24);
  EXPECT_EQ(model::from_half(0x4308, Type::kBf16), 136);
  EXPECT_EQ(model::to_half(65520, Type::kF16), 0x7C00);
}

// With A all ones and B[k][n] = 2^(k % 16) where n = k / 16, two sums spell out a row's columns.
TEST(Emulator, PlacesSparseValuesAsInAWorkedExample) {
  const auto as_bits = [](std::initializer_list<int> columns) {
    std::array<float, 2> halves = {};
    for (const int k : columns) halves.at(k / 16) += static_cast<float>(1 << (k % 16));
    return halves;
  };
  const auto upper = as_bits({0, 1, 4, 6, 9, 10, 12, 15, 17, 19, 22, 23, 24, 25, 29, 30});
  const auto lower = as_bits({2, 3, 5, 7, 8, 11, 13, 14, 16, 18, 20, 21, 24, 27, 29, 31});
  for (const int selector : {0, 1}) {
    EXPECT_EQ("", fault_in([&](int lane) {
                Words<4> b;
                for (int r = 0; r < 4; ++r) {
                  const int k = 2 * (lane % 4) + 8 * r;
                  const float first = lane / 4 == k / 16 ? static_cast<float>(1 << (k % 16)) : 0;
                  b[r] = model::make_pair<Type::kF16>(first, 2 * first);
                }
                const uint32_t places = lane == 2 * selector       ? 0x9CDEC984
                                        : lane == 2 * selector + 1 ? 0xDC4894ED
                                                                   : 0x44444444;
                Sums d = {};
                model::mma({Type::kF16,
                            d,
                            {{0x3C003C00, 0x3C003C00, 0x3C003C00, 0x3C003C00}},
                            b,
                            places,
                            selector});
                if (lane == 0) {
                  EXPECT_EQ(d, (Sums{upper[0], upper[1], lower[0], lower[1]}));
                }
              }));
  }
}

TEST(Emulator, FindsWhatIsUndefinedOnAGpu) {
  Arena arena(model_device());
  const std::byte* const data = arena.scratch(1024);
  const auto sparse = [](uint32_t places) {
    Sums d = {};
    model::mma_sparse<Type::kF16, 0>(d, {}, {}, places);
  };
  EXPECT_EQ(fault_in([&](int) { sparse(0x44444444); }), "");
  for (const uint32_t places : {0x44444440U, 0x44414444U, 0x54444444U})
    EXPECT_THAT(fault_in([&](int) { sparse(places); }), HasSubstr("illegal metadata"));
  EXPECT_THAT(fault_in([&](int i) { i == 5 ? void() : sparse(0x44444444); }),
              HasSubstr("lane is missing"));
  EXPECT_THAT(fault_in([&](int i) { i < 32 ? void() : model::barrier(); }),
              HasSubstr("thread is missing"));
  EXPECT_THAT(fault_in([&](int) { model::load<Words<4>>(data + 8); }), HasSubstr("misaligned"));
  EXPECT_THAT(fault_in([&](int) { model::load<uint8_t>(data + 1024); }), HasSubstr("out of range"));
  EXPECT_THAT(fault_in([&](int) { model::load<uint8_t>(&arena); }), HasSubstr("out of range"));
  EXPECT_THAT(fault_in([&](int i) { model::copy_async(kShared + 16 * i + 4, data); }),
              HasSubstr("misaligned"));
  EXPECT_THAT(fault_in([&](int i) { model::load_matrices(kShared + 8 * i); }),
              HasSubstr("before it is written"));
  EXPECT_THAT(fault_in([&](int) { model::load_matrices(kShared + 8); }), HasSubstr("misaligned"));
  EXPECT_THAT(fault_in([&](int i) { model::store_shared(kShared + 32 * i, i); }),
              HasSubstr("out of range"));
  EXPECT_THAT(fault_in([&](int i) { model::store_shared(kShared, i); }), HasSubstr("race"));

  const auto reading_a_copy = [&](bool commits, size_t pending, bool has_barrier) {
    return fault_in([&](int i) {
      model::copy_async(kShared + 16 * i, data);
      if (commits) model::commit_copies();
      model::land_copies(pending);
      if (has_barrier) model::barrier();
      model::load_shared<float>(kShared);
    });
  };
  EXPECT_EQ(reading_a_copy(true, 0, true), "");
  EXPECT_THAT(reading_a_copy(false, 0, true), HasSubstr("before its asynchronous copy lands"));
  EXPECT_THAT(reading_a_copy(true, 1, true), HasSubstr("before its asynchronous copy lands"));
  EXPECT_THAT(reading_a_copy(true, 0, false), HasSubstr("race"));
}

TEST(Emulator, FindsAnEarlyKernelThatDoesNotWait) {
  Arena arena(model_device());
  const std::byte* const data = arena.scratch(4);
  const auto loading = [&](bool waits) {
    return fault_in(
        [&](int) {
          if (waits) model::wait_for_earlier_kernels();
          model::load<float>(data);
        },
        {.starts_early = true});
  };
  EXPECT_EQ(loading(true), "");
  EXPECT_THAT(loading(false), HasSubstr("before it has waited"));
}

TEST(Emulator, FindsWhatIsUndefinedInAWarpgroup) {
  enum class Slip { kNone, kNoProxyFence, kNoFence, kMisaligned, kWarpsDiffer, kOverwrites };
  const auto multiplying = [](Slip slip) {
    const auto body = [&](int i) {
      std::array<Sums, 1> d = {};
      model::store_shared(kShared + 16 * i, Words<4>());
      if (slip != Slip::kNoProxyFence) model::show_writes_to_warpgroups();
      model::barrier();
      if (slip != Slip::kNoFence) model::start_warpgroup();
      const int offset = slip == Slip::kMisaligned ? 128 : slip == Slip::kWarpsDiffer ? i & 32 : 0;
      model::wgmma<Type::kF16>(d, {}, kShared + offset);
      model::commit_warpgroup();
      model::barrier();
      if (slip == Slip::kOverwrites) model::store_shared(kShared + 16 * i, Words<4>());
      model::wait_for_warpgroup<0>();
    };
    return fault_in(body, {.threads = 128, .shared_bytes = 2048});
  };
  EXPECT_EQ(multiplying(Slip::kNone), "");
  EXPECT_THAT(multiplying(Slip::kNoProxyFence), HasSubstr("passed no fence"));
  EXPECT_THAT(multiplying(Slip::kNoFence), HasSubstr("no fence before it"));
  EXPECT_THAT(multiplying(Slip::kMisaligned), HasSubstr("misaligned"));
  EXPECT_THAT(multiplying(Slip::kWarpsDiffer), HasSubstr("differ"));
  EXPECT_NE(multiplying(Slip::kOverwrites), "");
}

using Registers = std::vector<uint32_t>;

Registers probe_on(const Device& device, const Registers& inputs) {
  Arena arena(device);
  uint32_t* const outputs = arena.upload(Registers(kProbeThreads * kProbeOutputs));
  device.probe(device.target, arena.upload(inputs), outputs);
  return arena.download<uint32_t>(outputs, kProbeThreads * kProbeOutputs);
}

void expect_as_on_the_model(const Registers& inputs, const Registers& outputs, bool is_hopper) {
  Device device = model_device();
  device.target.is_hopper = is_hopper;
  const Registers modelled = probe_on(device, inputs);
  for (size_t i = 0; i < modelled.size(); ++i)
    ASSERT_EQ(outputs.at(i), modelled[i])
        << "thread " << i / kProbeOutputs << ", result " << i % kProbeOutputs;
}

Registers random_inputs(unsigned seed) {
  Registers inputs(kProbeThreads * kProbeInputs);
  std::ranges::generate(inputs, std::mt19937(seed));
  return inputs;
}

TEST(Emulator, RunsTheProbeOfAllInstructions) {
  const Registers inputs = random_inputs(0);
  const Registers outputs = probe_on(model_device(), inputs);
  // Lane 5 of ldmatrix gets word 1 of the row that lane 1 names, which lane 7 has copied.
  EXPECT_EQ(outputs[5 * kProbeOutputs + 7], inputs[7 * kProbeInputs + 1]);
}

// With TORCHSMASH_RECORD, it writes the GPU's registers to that file, for the next test.
TEST(Emulator, EqualsTheGpuInEachInstruction) {
  std::string reason;
  const Device* gpu = gpu_device(reason);
  if (gpu == nullptr) GTEST_SKIP() << reason;
  if (const char* path = std::getenv("TORCHSMASH_RECORD")) {
    std::ofstream file(path);
    for (const Registers& registers : {random_inputs(0), probe_on(*gpu, random_inputs(0))}) {
      for (size_t i = 0; i < registers.size(); ++i)
        file << std::hex << registers[i] << (i % 16 == 15 ? '\n' : ' ');
    }
    EXPECT_TRUE(file.flush()) << "cannot write " << path;
  }
  for (unsigned seed = 0; seed < 20 && !HasFailure(); ++seed)
    expect_as_on_the_model(random_inputs(seed), probe_on(*gpu, random_inputs(seed)),
                           gpu->target.is_hopper);
}

TEST(Emulator, EqualsWhatAGpuHasRecorded) {
  std::ifstream file(FIXTURES "/cuda_instructions.txt");
  if (!file) GTEST_SKIP() << "no GPU has recorded tests/fixtures/cuda_instructions.txt yet";
  const Registers all(std::istream_iterator<uint32_t>(file >> std::hex), {});
  ASSERT_EQ(all.size(), kProbeThreads * (kProbeInputs + kProbeOutputs));
  const auto middle = all.begin() + kProbeThreads * kProbeInputs;
  expect_as_on_the_model({all.begin(), middle}, {middle, all.end()}, /*is_hopper=*/true);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda::testing
