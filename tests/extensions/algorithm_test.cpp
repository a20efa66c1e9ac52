// Algorithms that are registered from outside the library.
#include "tests/support/calibrated.h"
#include "torchsmash/passes/pass.h"

namespace torchsmash::testing {
namespace {

/// Its name starts with that of a built-in algorithm.
struct AboveMean {
  static constexpr const char* kName = "magnitude_mean";
  double factor = 1;
  TargetModules target_modules = {};

  void declare(OptionList& list) { list.add("factor", factor, "of the mean magnitude", {0, 4}); }
};

void prune_below_mean(WeightWork& work, const AboveMean& options) {
  const Tensor sizes = work.original.abs();
  work.keep_only(sizes.ge(options.factor * sizes.mean()));
}

/// Keeps the columns whose calibration inputs are not all zero.
void prune_unused_columns(WeightWork& work, OptionValues /*options*/) {
  work.keep_only(work.inputs->moments().peak.gt(0).expand_as(work.original));
}

struct ShiftBiases {
  static constexpr const char* kName = "shift_biases";
  double by = 0;

  void declare(OptionList& list) { list.add("by", by, "what is added"); }
};

void shift_biases(const PassContext& context, const ShiftBiases& options) {
  for (size_t i = 0; i < context.pending.layers.size(); ++i) {
    const Layer& layer = context.pending.layers[i];
    if (!layer.name().ends_with("bias")) continue;
    context.pending.values[i] = layer.tensor() + options.by;
    context.record(i, ShiftBiases::kName);
  }
}

class OwnAlgorithm : public Seeded {
 protected:
  // NOLINTNEXTLINE(readability-identifier-naming): GoogleTest calls it by this name.
  static void SetUpTestSuite() {
    register_algorithm({.name = AboveMean::kName,
                        .stage = Stage::kPrune,
                        .options = options_of<AboveMean>(),
                        .apply = prune_below_mean});
    register_algorithm({.name = "unused_columns",
                        .stage = Stage::kPrune,
                        .needs = needs_inputs,
                        .apply = prune_unused_columns});
    register_algorithm({.name = ShiftBiases::kName,
                        .options = options_of<ShiftBiases>(),
                        .pass = Pass{.phase = Phase::kRecover, .run = shift_biases}});
  }

  TemporaryFolder folder;
};

TEST_F(OwnAlgorithm, APerWeightOneRunsAheadOfABuiltInQuantizer) {
  const nn::Linear net(64, 32);
  const Tensor before = net->weight.detach().clone();
  const SmashReport report =
      smash(net, SmashConfig().add("rtn:bits=8").add(AboveMean{.factor = 1.5})).report();
  EXPECT_EQ(report["weight"].algorithm, "magnitude_mean+rtn");
  EXPECT_TRUE(close(dense(net->weight), before * before.abs().ge(1.5 * before.abs().mean()), 0.01));
}

TEST_F(OwnAlgorithm, ItsOptionsAreParsedFromTheirOneDeclaration) {
  SmashConfig config;
  config["magnitude_mean_factor"] = "2";
  EXPECT_EQ(config, SmashConfig().add(AboveMean{.factor = 2}));
  EXPECT_EQ(SmashConfig::from_json(config.to_json()), config);
  EXPECT_EQ(SmashConfig().add("magnitude_mean").get("magnitude_mean.factor"), 1);
  EXPECT_THAT(error_of([] { SmashConfig().add("magnitude_mean:factor=5"); }),
              HasSubstr("factor must be 0 to 4"));
}

TEST_F(OwnAlgorithm, ItGetsCalibrationInputs) {
  const nn::Linear net(64, 32);
  const Tensor inputs = at::randn({256, 64});
  inputs.slice(1, 16).zero_();
  const Tensor expected = net->weight.detach() * at::arange(64).lt(16);
  smash(net, config_of({"unused_columns"}, inputs));
  EXPECT_TRUE(dense(net->weight).equal(expected));
}

TEST_F(OwnAlgorithm, ItGetsAllRowsOfAWeightThatACheckpointWouldStream) {
  const nn::Linear net(1001, 2300);
  const Tensor before = net->weight.detach().mul_(at::linspace(0.1, 1, 2300).unsqueeze(1)).clone();
  save(*net.ptr(), folder / "input");
  smash_checkpoint(folder / "input", folder / "output", SmashConfig().add(AboveMean{}));
  load(*net.ptr(), folder / "output");
  EXPECT_TRUE(dense(net->weight).equal(before * before.abs().ge(before.abs().mean())));
}

TEST_F(OwnAlgorithm, AWholeModelOneRunsAndIsChecked) {
  const nn::Linear net(64, 32);
  const Tensor bias = net->bias.detach().clone();
  const SmashConfig config = config_of({"shift_biases:by=3", "rtn:bits=8"}, at::randn({256, 64}));
  EXPECT_FALSE(preview(net, config).quality->is_within_bound());
  EXPECT_TRUE(net->bias.equal(bias));
  EXPECT_EQ(smash(net, config).report()["bias"].algorithm, "shift_biases");
  EXPECT_TRUE(net->bias.equal(bias + 3));
}

TEST_F(OwnAlgorithm, AWholeModelOneIsRefusedWhereItCannotRun) {
  const nn::Linear net(64, 32);
  save(*net.ptr(), folder / "input");
  EXPECT_THAT(
      error_of([&] { preview_checkpoint(folder / "input", SmashConfig().add("shift_biases")); }),
      HasSubstr("shift_biases needs the model's forward"));
  EXPECT_THAT(error_of([&] { smash(net, SmashConfig().add("shift_biases").add("shift_biases")); }),
              HasSubstr("only once"));
}

TEST_F(OwnAlgorithm, AMistakeInItIsNamedAndLeavesTheModelAlone) {
  using Apply = void (*)(WeightWork&, OptionValues);
  const std::vector<std::tuple<Stage, Apply, const char*>> mistakes = {
      {Stage::kQuantize, [](WeightWork& work, OptionValues) { work.matrix().zero_(); },
       "gave no result"},
      {Stage::kQuantize, [](WeightWork& work, OptionValues) { work.inputs.value().hessian(); },
       "Algorithm::needs"},
      {Stage::kQuantize, [](WeightWork& work, OptionValues) { work.matrix().mm(work.matrix()); },
       "cannot compress 'weight'"},
      {Stage::kQuantize,
       [](WeightWork& work, OptionValues) { work.weight = quantize_rtn(work.matrix().t(), {}); },
       "has shape [64, 32]"},
      {Stage::kQuantize,
       [](WeightWork& work, OptionValues) { quantize_rtn(work.matrix() * NAN, {}); }, "no NaN"},
      {Stage::kQuantize,
       [](WeightWork& work, OptionValues) { quantize_rtn(work.matrix(), {.group_size = 0}); },
       "groups of 0"},
      {Stage::kPrune,
       [](WeightWork& work, OptionValues) { work.weight = quantize_rtn(work.matrix(), {}); },
       "only a quantizer"}};
  const nn::Linear net(64, 32);
  const Tensor before = net->weight.detach().clone();
  for (int count = 0; const auto& [stage, apply, message] : mistakes) {
    const std::string name = "mistake" + std::to_string(++count);
    register_algorithm({.name = name, .stage = stage, .apply = apply});
    EXPECT_THAT(error_of([&] { smash(net, SmashConfig().add(name)); }), HasSubstr(message));
    EXPECT_TRUE(net->weight.equal(before));
  }
}

TEST_F(OwnAlgorithm, OptionsThatCouldNotBeSetAreRefused) {
  for (const std::vector<Option>& options :
       std::vector<std::vector<Option>>{{{"name", true}},
                                        {{"include", true}},
                                        {{"groupSize", true}},
                                        {{"weight_bits", true}},
                                        {{"twice", true}, {"twice", false}},
                                        {{"negative", -1.0}},
                                        {{"list", {1, 2}}}}) {
    EXPECT_THAT(error_of([&] {
                  register_algorithm({.name = "odd",
                                      .stage = Stage::kPrune,
                                      .options = options,
                                      .apply = prune_below_mean});
                }),
                HasSubstr(options[0].name));
  }
}

TEST_F(OwnAlgorithm, OneThatWouldClashOrDoNothingIsNotRegistered) {
  const auto refusal = [](const Algorithm& algorithm) {
    return error_of([&] { register_algorithm(algorithm); });
  };
  EXPECT_THAT(refusal({.name = "rtn", .stage = Stage::kPrune, .apply = prune_below_mean}),
              HasSubstr("already"));
  for (const char* name : {"", "a:b", "Upper", "strict", "torchao"})
    EXPECT_THAT(refusal({.name = name, .stage = Stage::kPrune, .apply = prune_below_mean}),
                HasSubstr("a name has only"));
  EXPECT_THAT(refusal({.name = "idle", .stage = Stage::kPrune}), HasSubstr("it needs a stage"));
  EXPECT_THAT(refusal({.name = "idle", .apply = prune_below_mean}), HasSubstr("it needs a stage"));
  EXPECT_THAT(refusal({.name = "idle", .pass = Pass{.phase = Phase::kServe, .run = shift_biases}}),
              HasSubstr("the function of its phase"));
}

}  // namespace
}  // namespace torchsmash::testing
