#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

class DataScheduler : public Seeded {
 protected:
  double level(const char* name = "a") {
    return sparsifier.config(name)["sparsity_level"].get<double>();
  }

  DataNormSparsifier sparsifier{{.sparsity_level = 0.8, .sparse_block_shape = {1, 1}},
                                {{"a", at::arange(1000.0)}}};
};

TEST_F(DataScheduler, TheCubicRisesFromItsStartToEachItemsOwnLevel) {
  sparsifier.add_data("b", at::ones({4}), {{"sparsity_level", 0.1}});
  CubicDataScheduler scheduler(sparsifier, {.initial_level = 0.16, .begin = 1, .steps = 4});
  EXPECT_EQ(scheduler.last_epoch(), 0);
  for (const int64_t zeros : {160, 160, 530, 720, 790, 800, 800}) {
    sparsifier.step();
    EXPECT_EQ(zeros_of(sparsifier.get_mask("a")), zeros);
    EXPECT_EQ(scheduler.get_last_param().at("a"), level());
    EXPECT_DOUBLE_EQ(level("b"), 0.1);
    scheduler.step();
  }
  EXPECT_EQ(scheduler.base_param().at("a"), 0.8);
}

TEST_F(DataScheduler, ALambdaScalesAnyNumberAndEnablesUpdates) {
  sparsifier.config("a").update(
      {{"sparsity_level", 1}, {"sparse_block_shape", {1, 4}}, {"zeros_per_block", 1}});
  LambdaDataScheduler scheduler(
      sparsifier, [](int64_t epoch) { return static_cast<double>(epoch); }, "zeros_per_block");
  for (const int64_t zeros : {250, 500}) {
    sparsifier.enable_mask_update(false);
    scheduler.step();
    sparsifier.step();
    EXPECT_EQ(zeros_of(sparsifier.get_mask("a")), zeros);
  }
}

TEST_F(DataScheduler, AnItemThatComesLaterJoinsTheSchedule) {
  CubicDataScheduler scheduler(sparsifier, {.steps = 2});
  sparsifier.add_data("b", at::ones({4}));
  scheduler.step();
  EXPECT_DOUBLE_EQ(level("b"), 0.7);
}

TEST_F(DataScheduler, OnlyTheCallerChangesABase) {
  const CubicDataScheduler first(sparsifier);
  CubicDataScheduler second(sparsifier, {.steps = 1});
  second.step();
  EXPECT_DOUBLE_EQ(level(), 0.8);
  sparsifier.config("a")["sparsity_level"] = 0.3;
  second.step();
  EXPECT_DOUBLE_EQ(level(), 0.3);
}

TEST_F(DataScheduler, ResumesFromItsState) {
  CubicDataScheduler first(sparsifier, {.steps = 2});
  first.step();
  CubicDataScheduler second(sparsifier, {.steps = 2});
  second.load_state_dict(nlohmann::json::parse(first.state_dict().dump()));
  EXPECT_DOUBLE_EQ(level(), 0.7);
  second.step();
  EXPECT_DOUBLE_EQ(level(), 0.8);
}

TEST_F(DataScheduler, RefusesWhatCannotWork) {
  const auto not_a_number = [](int64_t) { return NAN; };
  EXPECT_THAT(
      error_of([&] { return LambdaDataScheduler(sparsifier, not_a_number, "level").last_epoch(); }),
      HasSubstr("no number \"level\""));
  EXPECT_THAT(error_of([&] { return LambdaDataScheduler(sparsifier, not_a_number).last_epoch(); }),
              HasSubstr("gives nan"));
  EXPECT_THAT(error_of([&] { return CubicDataScheduler(sparsifier, {.steps = 0}).last_epoch(); }),
              HasSubstr("one step"));
  EXPECT_EQ(level(), 0.8);
  EXPECT_THAT(error_of([&] { CubicDataScheduler(sparsifier).load_state_dict({{"a", 1}}); }),
              HasSubstr("not a scheduler's state"));
}

}  // namespace
}  // namespace torchsmash::testing
