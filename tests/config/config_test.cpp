#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using nlohmann::json;

TEST(Config, TypedJsonAndTextOptionsAgree) {
  const SmashConfig typed = SmashConfig().add(
      Rtn{.bits = 3, .symmetric = false, .target_modules = {.exclude = {"head"}}});
  EXPECT_EQ(typed, SmashConfig().add("rtn", {{"bits", 3},
                                             {"symmetric", false},
                                             {"target_modules", {{"exclude", {"head"}}}}}));
  EXPECT_EQ(typed, SmashConfig().add("RTN: Bits = 3, symmetric=False,exclude=head"));
  EXPECT_EQ(typed, SmashConfig::from_json(json::parse(
                       R"({"rtn": true, "half": false, "half_dtype": "f16", "rtn_bits": "3",
                           "rtn_symmetric": 0, "rtn_target_modules": {"exclude": "head"}})")));
}

TEST(Config, RoundTripsThroughJsonAndAFile) {
  SmashConfig config;
  config.add("rtn:group_size=row,include=a*,include=b")
      .add("rtn:format=q8_0,include=c")
      .add(Half{});
  config.set_strict(true).set_target_modules({.exclude = {"d"}});
  EXPECT_EQ(SmashConfig::from_json(config.to_json()).steps(), config.steps());
  const TemporaryFolder folder;
  write_file(folder / "config.json", config.to_json().dump(2));
  const SmashConfig again = SmashConfig::from_file(folder / "config.json");
  EXPECT_TRUE(again.strict());
  EXPECT_EQ(again.target_modules(), config.target_modules());
  EXPECT_EQ(again.steps().size(), 3U);
}

TEST(Config, WorksLikeADictionary) {
  SmashConfig config;
  EXPECT_FALSE(config.contains("rtn"));
  config["rtn"]["group_size"] = 64;
  EXPECT_TRUE(config.contains("rtn") && config.contains("rtn_bits"));
  EXPECT_FALSE(config.contains("rtn.bitz"));
  EXPECT_EQ(config["rtn.group_size"].get<int>(), 64);
  EXPECT_TRUE(config["rtn_bits"] == 4);
  config["rtn"] = {{"format", "q8_0"}};
  EXPECT_EQ(std::as_const(config)["rtn"]["bits"], 8);
  config["rtn"] = false;
  EXPECT_TRUE(config.steps().empty());
}

TEST(Config, NamesTheCauseAndStaysAsItWas) {
  SmashConfig config;
  config.add("rtn:format=q4_0");
  const SmashConfig before = config;
  const auto adding = [&](std::string_view text) { return error_of([&] { config.add(text); }); };
  EXPECT_THAT(adding("rnt"), HasSubstr("did you mean \"rtn\""));
  EXPECT_THAT(adding("rtn:groupsize=3"), HasSubstr("did you mean \"group_size\""));
  EXPECT_THAT(adding("rtn:num_bits=3"), HasSubstr("did you mean \"bits\""));
  EXPECT_THAT(adding("rtn:bits=9"), HasSubstr("bits must be 2 to 8"));
  EXPECT_THAT(adding("rtn:bits=3.5"), HasSubstr("bits must be 2 to 8"));
  EXPECT_THAT(adding("rtn:bits"), HasSubstr("key=value"));
  EXPECT_THAT(adding("rtn:bits=3,bits=4"), HasSubstr("twice"));
  EXPECT_THAT(adding("rtn:group_size=0"), HasSubstr("1 and up or row"));
  EXPECT_THAT(adding("rtn:format=nf4"), HasSubstr("did you mean codebook=nf4"));
  EXPECT_THAT(adding("rtn:codebook=nf4,bits=3"), HasSubstr("codebook=nf4 means bits=4, not 3"));
  EXPECT_THAT(error_of([&] { config["rtn.bits"] = 8; }),
              HasSubstr("format=q4_0 means bits=4, not 8"));
  EXPECT_THAT(error_of([&] { config["strikt"] = true; }), HasSubstr("did you mean \"strict\""));
  EXPECT_THAT(error_of([&] { config["target_modules"] = {{"includes", "a"}}; }),
              HasSubstr("\"include\""));
  EXPECT_THAT(error_of([&] { config["target_modules"] = {{"include", 3}}; }),
              HasSubstr("list of globs"));
  EXPECT_THAT(error_of([&] { config.get("half.dtype"); }), HasSubstr("half is not in the config"));
  EXPECT_THAT(error_of([&] { config.add_data("text.txt"); }), HasSubstr("add_tokenizer"));
  EXPECT_THAT(error_of([] { SmashConfig::from_json(json::array()); }), HasSubstr("JSON object"));
  EXPECT_EQ(config, before);
}

TEST(Config, TakesWhatPrunaSaves) {
  json saved = json::parse(R"({"half": true, "hqq": false, "hqq_weight_bits": 4, "gptq": null,
      "hqq_diffusers": false, "deepcache": false, "deepcache_interval": 2, "quantizer": null,
      "text_to_text_lora": false, "newcomer": false, "batch_size": 1, "device": "cpu",
      "device_map": null, "save_fns": [], "load_fns": ["transformers"], "reapply_after_load": {}})");
  EXPECT_EQ(SmashConfig::from_json(saved), SmashConfig().add("half"));
  saved["hqq_diffusers"] = true;
  EXPECT_THAT(error_of([&] { SmashConfig::from_json(saved); }), HasSubstr("use hqq"));
  EXPECT_THAT(error_of([] { SmashConfig::from_json({{"strikt", false}}); }),
              HasSubstr("\"strict\""));
}

TEST(Config, TakesPrunasOptionsForTheAlgorithmsThatWeShare) {
  const SmashConfig ours = SmashConfig().add("hqq:bits=2,group_size=32");
  EXPECT_EQ(SmashConfig::from_json(json::parse(R"({"hqq": true, "hqq_weight_bits": 2,
      "hqq_group_size": 32, "hqq_backend": "torchao_int4", "hqq_compute_dtype": "torch.float16",
      "hqq_force_hf_implementation": false, "hqq_target_modules": null})")),
            ours);
  EXPECT_EQ(SmashConfig::from_json(json::parse(
                R"({"Algorithms": [{"Name": "HQQ", "Weight_Bits": 2, "group_size": "32"}]})")),
            ours);
  EXPECT_THAT(error_of([] { SmashConfig().add("hqq:bits=2,weight_bits=4"); }), HasSubstr("twice"));
}

TEST(PrunaNames, GetOurEquivalent) {
  const std::map<std::string, std::string> ours = {{"deepcache", "step_cache"},
                                                   {"stable_fast", "compile"},
                                                   {"ifw", "batcher"},
                                                   {"whisper_s2t", "batcher"},
                                                   {"c_whisper", "compile"},
                                                   {"quanto", "rtn"},
                                                   {"hqq_diffusers", "use hqq"},
                                                   {"Torch_Structured", "use structured"},
                                                   {"text_to_text_lora", "distill"},
                                                   {"zipar", "no equivalent"}};
  for (const auto& [name, hint] : ours) {
    EXPECT_THAT(error_of([&] { SmashConfig().add(name); }),
                AllOf(HasSubstr("Pruna"), HasSubstr(hint)));
    EXPECT_THAT(error_of([&] { SmashConfig::from_json({{name + "_bits", 4}}); }), HasSubstr(hint));
    EXPECT_THAT(error_of([&] { SmashConfig::from_json({{"batcher", name}}); }), HasSubstr(hint));
  }
}

}  // namespace
}  // namespace torchsmash::testing
