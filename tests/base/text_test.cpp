#include "torchsmash/base/text.h"

#include <gmock/gmock.h>

#include "tests/support/expect.h"
#include "torchsmash/io/state_dict.h"
#include "torchsmash/io/weight_entry.h"

namespace torchsmash::testing {
namespace {

using namespace std::string_view_literals;

std::string read_back(std::string_view bytes) {
  const TemporaryFolder folder;
  write_file(folder / "text", bytes);
  return read_text_file(folder / "text");
}

TEST(Text, EveryWayOfSavingGivesTheSameText) {
  for (const std::string_view bytes :
       {"é\na\n"sv, "\xEF\xBB\xBFé\r\na\r\n"sv, "é\ra\r"sv, "\xFF\xFE\xE9\0\r\0\n\0a\0\n\0"sv,
        "\xFE\xFF\0\xE9\0\n\0a\0\n"sv}) {
    EXPECT_EQ(read_back(bytes), "é\na\n");
  }
  EXPECT_EQ(read_back("\xFF\xFE\x2D\x4E\x3D\xD8\x00\xDE"sv), "中😀");
}

TEST(Text, OtherBytesAreRefused) {
  EXPECT_THAT(error_of([] { read_back("one\ncaf\xE9 au lait"); }),
              ::testing::HasSubstr("not UTF-8 text, from line 2"));
  EXPECT_THAT(error_of([] { read_back("a\0b"sv); }), ::testing::HasSubstr("binary"));
}

TEST(Text, CommentsDoNotHideNesting) {
  const std::string deep = std::string(100000, '[') + std::string(100000, ']');
  EXPECT_THAT(error_of([&] { parse_json("/* \" */" + deep, "it"); }),
              ::testing::HasSubstr("nested"));
  EXPECT_TRUE(parse_scalar(deep).is_null());
  EXPECT_EQ(parse_scalar(" 4 "), 4);
}

TEST(Text, AFileThatPeopleEditRepeatsNoKey) {
  const TemporaryFolder folder;
  const auto read = [&](std::string_view text) {
    write_file(folder / "file", text);
    read_json_file(folder / "file", [](const nlohmann::json&) {});
  };
  read(R"({"a": {"bits": 4}, "bits": [{"bits": 4}, {"bits": 4}]})");
  EXPECT_THAT(error_of([&] { read(R"({"a": {"bits": 4, "bits": 8}})"); }),
              ::testing::HasSubstr("\"bits\" is given twice"));
}

TEST(StateDict, RefusesTooManyAxesAndARepeatedName) {
  const auto entry = [](size_t axes) {
    std::string sizes = "(";
    for (size_t i = 0; i < axes; ++i) sizes += "K\1";
    return "\x8C\1wctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\n\x8C\1kNNtQK\1" +
           sizes + 't' + sizes + "ttRs";
  };
  const auto read = [](const std::string& entries) {
    return parse_state_dict('}' + entries + '.', "it");
  };
  EXPECT_EQ(read(entry(64)).size(), 1U);
  EXPECT_THAT(error_of([&] { read(entry(65)); }), ::testing::HasSubstr("64 axes"));
  EXPECT_THAT(error_of([&] { read(entry(1) + entry(2)); }), ::testing::HasSubstr("twice"));
}

TEST(WeightEntry, TakesOnlyIntegersThatFitAndPossibleShapes) {
  const auto refusal = [](const char* key, const nlohmann::json& value) {
    auto entry = nlohmann::json::parse(R"({"shape": [2, 2], "axes": [0, 1], "bits": 16,
        "group_size": 0, "activations": "float", "parts": ["values"]})");
    entry[key] = value;
    return error_of([&] { WeightEntry::parse(entry, "it"); });
  };
  EXPECT_THAT(refusal("bits", 4294967300), ::testing::HasSubstr("no possible integer"));
  EXPECT_THAT(refusal("group_size", 1e300), ::testing::HasSubstr("no possible integer"));
  EXPECT_THAT(refusal("shape", {-1, 2}), ::testing::HasSubstr("not a possible shape"));
  EXPECT_THAT(refusal("parts", 3), ::testing::HasSubstr("damaged"));
}

TEST(Text, TablesAlignAndHoldNoControlCharacters) {
  EXPECT_EQ(format_table({{"é", "b"}, {"c\033d", "e"}}), "é    b\nc?d  e\n");
}

TEST(Json, LeavesOutTheChosenMembers) {
  const auto skips = [](size_t depth, const std::string& key) {
    return depth == 2 && key[0] == 'x';
  };
  EXPECT_EQ(
      parse_json(R"({"x": {"x1": [{"a": [1]}, {}], "b": [2], "x2": "c"}, "d": [3]})", "it", skips)
          .dump(),
      R"({"d":[3],"x":{"b":[2]}})");
}

}  // namespace
}  // namespace torchsmash::testing
