#include "tests/support/tensors.h"
#include "torchsmash/base/files.h"

namespace torchsmash::testing {
namespace {

using Report = Seeded;
using ::testing::Not;

TEST_F(Report, AWeightsErrorIsMeasuredAndSaved) {
  const auto net = std::make_shared<Net>();
  const Tensor before = net->first->weight.detach().clone();
  const SmashedModel smashed = smash(net, SmashConfig().add("rtn:bits=3"));
  const auto expected =
      ((dense(net->first->weight) - before).norm() / before.norm()).item<double>();
  EXPECT_NEAR(*inspect(smashed)["first.weight"].error, expected, 1e-4);
  const TemporaryFolder folder;
  smashed.save(folder / "net");
  EXPECT_EQ(inspect(folder / "net")["first.weight"].error, smashed.report()["first.weight"].error);
  EXPECT_FALSE(smashed.report()["first.bias"].error);
}

TEST_F(Report, NamesStayTextInEveryFormat) {
  const std::string name = "=cmd|\"<script>\x1b[2J\xFF";
  Model model = nn::Linear(64, 8);
  model.set_name(name);
  EvaluationAgent agent(
      Task({"sqnr", "disk_memory"}, DataModule::from_tensors(at::randn({9, 64}))));
  EvaluationReport report{{{agent.evaluate(model), inspect(model)}, {agent.evaluate(model)}}};
  const SmashedModel smashed = smash(model);
  report.models.push_back({agent.evaluate(smashed), smashed.report()});
  report.models.back().weights.weights[0].name = name;

  const TemporaryFolder folder;
  const auto saved = [&](const char* file) {
    report.save(folder / file);
    return read_file(folder / file);
  };
  EXPECT_THAT(saved("r.HTML"), AllOf(HasSubstr("&#60;script&#62;"), Not(HasSubstr("<script")),
                                     Not(HasSubstr("\xFF")), Not(HasSubstr("nan"))));
  EXPECT_THAT(saved("r.csv"), HasSubstr("\n\"'=cmd|\"\"<script>"));
  const auto json = nlohmann::json::parse(saved("r.json"));
  EXPECT_THAT(json["models"][0]["model"].get<std::string>(),
              ::testing::StartsWith("=cmd|\"<script>"));
  EXPECT_TRUE(json["models"][1]["metrics"]["sqnr"]["value"].is_null());
  EXPECT_EQ(json["models"][1]["metrics"]["sqnr"]["protocol"]["identical"], true);
  EXPECT_THAT(c10::str(report, report.models[2].evaluation), Not(HasSubstr("\x1b")));
  EXPECT_THAT(error_of([&] { report.save(folder / "r.txt"); }), HasSubstr(".html, .json or .csv"));
}

}  // namespace
}  // namespace torchsmash::testing
