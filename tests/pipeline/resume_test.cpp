#include <gmock/gmock.h>

#include "tests/support/calibrated.h"
#include "tests/support/expect.h"
#include "torchsmash/base/files.h"

namespace torchsmash::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Resuming : public ::testing::Test {
 protected:
  Resuming() {
    at::manual_seed(0);
    inputs = correlated(256, kWidth);
    config = config_of({"sparsegpt:pattern=2:4", "hadamard", "gptq", "static_activations"}, inputs);
    config.set_resume_folder(folder / "resume");
  }

  static Model make(uint64_t seed = 1) {
    at::manual_seed(seed);
    nn::Sequential net;
    for (int i = 0; i < 4; ++i) net->push_back(nn::Linear(kWidth, kWidth));
    return {net, [net](const std::vector<Tensor>& x) mutable { return net->forward(x[0]); }};
  }

  void stop_after_two_weights() const {
    const auto stop = [](const Progress& progress) {
      if (progress.done == 2 * kWidth * kWidth) throw std::runtime_error("stop");
    };
    EXPECT_THROW(smash(make(), config, stop), std::runtime_error);
  }

  static constexpr int64_t kWidth = 64;
  TemporaryFolder folder;
  Tensor inputs;
  SmashConfig config;
};

TEST_F(Resuming, GivesTheFileOfAnUnbrokenRun) {
  smash(make(), SmashConfig(config).set_resume_folder({})).save(folder / "unbroken");
  stop_after_two_weights();
  const SmashedModel resumed = smash(make(), config);
  EXPECT_THAT(other_warnings(resumed.report()),
              ElementsAre(HasSubstr("2 weights were taken from")));
  resumed.save(folder / "resumed");
  EXPECT_EQ(read_file(folder / "resumed"), read_file(folder / "unbroken"));
  EXPECT_FALSE(fs::exists(folder / "resume"));
}

TEST_F(Resuming, TakesNothingFromAnotherRun) {
  stop_after_two_weights();
  EXPECT_THAT(other_warnings(preview(make(2), config)), IsEmpty());
  EXPECT_THAT(other_warnings(preview(make(), SmashConfig(config).set("gptq.bits", 3))), IsEmpty());
  EXPECT_THAT(other_warnings(preview(
                  make(), SmashConfig(config).add_data(DataModule::from_tensors(2 * inputs)))),
              IsEmpty());
}

TEST_F(Resuming, OutlastsAFailedSaveAndSparesOtherFiles) {
  const SmashedModel smashed = smash(make(), config);
  write_file(folder / "resume" / "notes", "mine");
  EXPECT_THROW(smashed.save(folder.path()), Error);
  EXPECT_THAT(other_warnings(preview(make(), config)),
              ElementsAre(HasSubstr("4 weights were taken")));
  smashed.save(folder / "out");
  EXPECT_THAT(std::vector<fs::path>(fs::directory_iterator(folder / "resume"), {}),
              ElementsAre(folder / "resume" / "notes"));
}

TEST_F(Resuming, CalibratesADamagedWeightAgain) {
  smash(make(), SmashConfig(config).set_resume_folder({})).save(folder / "unbroken");
  for (const bool is_cut : {false, true}) {
    stop_after_two_weights();
    const fs::path file = *fs::directory_iterator(folder / "resume");
    std::string bytes = read_file(file);
    bytes.back() = static_cast<char>(~bytes.back());
    write_file(file, is_cut ? bytes.substr(0, 10) : bytes);
    const SmashedModel resumed = smash(make(), config);
    EXPECT_THAT(other_warnings(resumed.report()),
                ElementsAre(HasSubstr("1 weights were taken"), HasSubstr(file.string())));
    resumed.save(folder / "resumed");
    EXPECT_EQ(read_file(folder / "resumed"), read_file(folder / "unbroken"));
  }
}

}  // namespace
}  // namespace torchsmash::testing
