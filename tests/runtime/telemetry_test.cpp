#include "tests/support/tensors.h"
#include "torchsmash/base/files.h"

namespace torchsmash::testing {
namespace {

TEST(Telemetry, CountsOnlyWhileItIsOnAndAddsToTheFile) {
  const TemporaryFolder folder;
  const auto work = [&] {
    const SmashedModel smashed = smash(std::make_shared<Net>(), SmashConfig().add("half"));
    smashed.forward(at::ones({1, 40}));
    smashed.save(folder / "net");
    load(std::make_shared<Net>(), folder / "net");
    error_of([&] { load(std::make_shared<Net>(), folder / "absent"); });
  };
  for (int round = 0; round < 2; ++round) {
    start_telemetry(folder / "counts.prom");
    work();
    stop_telemetry();
    work();
  }
  const std::string text = read_file(folder / "counts.prom");
  for (const std::string function : {"smash", "call", "save", "load"}) {
    EXPECT_THAT(text, ::testing::ContainsRegex(
                          "\ntorchsmash_function_calls_total.function=\"" + function +
                          "\",status=\"success\",smash_config=\"[^\n]*\\\\\"half[^\n]* 2\n"));
  }
  EXPECT_THAT(text, HasSubstr("{function=\"load\",status=\"error\",smash_config=\"\"} 2\n"));
}

TEST(Telemetry, LeavesAnotherKindOfFileAlone) {
  const TemporaryFolder folder;
  write_file(folder / "notes", "keep 1\n");
  EXPECT_THAT(error_of([&] { start_telemetry(folder / "notes"); }),
              HasSubstr("other than telemetry"));
  EXPECT_EQ(read_file(folder / "notes"), "keep 1\n");
}

}  // namespace
}  // namespace torchsmash::testing
