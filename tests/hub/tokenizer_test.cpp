#include "torchsmash/hub/tokenizer/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <future>

#include "tests/support/expect.h"

namespace torchsmash::hub {
namespace {

using Json = nlohmann::json;
using ::testing::ElementsAre;
using testing::error_of;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;

// "Ġ" spells a space, and "Ã" and "©" spell the two bytes of "é".
constexpr const char* kFile = R"({
  "added_tokens": [{"id": 13, "content": "<s>", "normalized": false}],
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "decoder": {"type": "ByteLevel"},
  "model": {
    "type": "BPE",
    "vocab": {"a": 0, "b": 1, "c": 2, "Ġ": 3, "1": 4, "Ã": 5, "©": 6,
              "bc": 7, "ab": 8, "aa": 9, "Ġa": 10, "11": 11, "abc": 12},
    "merges": ["b c", "a b", "a a", "Ġ a", "1 1"]
  }
})";

/// `kFile` changed by a JSON merge patch.
std::shared_ptr<const Tokenizer> patched(std::string_view patch) {
  Json file = Json::parse(kFile);
  file.merge_patch(Json::parse(patch));
  return parse_tokenizer(file.dump());
}

std::shared_ptr<const Tokenizer> with_step(const Json& step) {
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  const Json sequence = {{"type", "Sequence"}, {"pretokenizers", {step, bytes}}};
  return patched(Json{{"pre_tokenizer", sequence}}.dump());
}

std::shared_ptr<const Tokenizer> with_split(const char* regex, const char* behavior = "Isolated") {
  return with_step({{"type", "Split"}, {"pattern", {{"Regex", regex}}}, {"behavior", behavior}});
}

TEST(TokenizerTest, MergesByRankAndThenFromTheLeft) {
  for (const char* patch : {"{}", R"({"model": {"merges": [["b","c"], ["a","b"], ["a","a"]]}})"}) {
    EXPECT_THAT(patched(patch)->encode("abc"), ElementsAre(0, 7));
    EXPECT_THAT(patched(patch)->encode("aaa"), ElementsAre(9, 0));
    EXPECT_THAT(patched(patch)->encode(""), IsEmpty());
  }
}

TEST(TokenizerTest, TakesWholeWordsWhenMergesAreIgnored) {
  const auto tokenizer = patched(R"({"model": {"ignore_merges": true}})");
  EXPECT_THAT(tokenizer->encode("abc"), ElementsAre(12));
  EXPECT_THAT(tokenizer->encode("abcc"), ElementsAre(0, 7, 2));
}

TEST(TokenizerTest, DropsOrReplacesBytesThatTheVocabularyLacks) {
  EXPECT_THAT(patched("{}")->encode("axxb"), ElementsAre(8));
  EXPECT_THAT(patched(R"({"model": {"unk_token": "c"}})")->encode("axxb"), ElementsAre(0, 2, 2, 1));
  EXPECT_THAT(patched(R"({"model": {"unk_token": "c", "fuse_unk": true}})")->encode("axxb"),
              ElementsAre(0, 2, 1));
}

TEST(TokenizerTest, AppliesEachPreTokenizer) {
  EXPECT_THAT(patched("{}")->encode("a  a11"), ElementsAre(0, 3, 10, 11));
  EXPECT_THAT(patched(R"({"pre_tokenizer": {"add_prefix_space": true}})")->encode("a<s>a"),
              ElementsAre(10, 13, 10));
  EXPECT_THAT(with_step({{"type", "Digits"}, {"individual_digits", true}})->encode("11"),
              ElementsAre(4, 4));
  EXPECT_THAT(with_split("b")->encode("abc"), ElementsAre(0, 1, 2));
  EXPECT_THAT(with_split("b", "Removed")->encode("aba"), ElementsAre(0, 0));
}

TEST(TokenizerTest, DoesNotTakeTheMongolianVowelSeparatorForASpace) {
  EXPECT_THAT(with_split(R"(\s)")->encode("a\u180Eb"), ElementsAre(8));
  EXPECT_THAT(with_split(R"(\s)")->encode("a\u2003b"), ElementsAre(0, 1));
}

TEST(TokenizerTest, ComposesAccentsOnlyWhenAsked) {
  EXPECT_THAT(patched(R"({"normalizer": {"type": "NFC"}})")->encode("e\u0301"), ElementsAre(5, 6));
  EXPECT_THAT(patched("{}")->encode("e\u0301"), IsEmpty());
}

TEST(TokenizerTest, MatchesTheLongestAddedTokenAndStripsAroundIt) {
  const auto tokenizer = patched(R"({"added_tokens": [
      {"content": "<s>", "normalized": false, "lstrip": true},
      {"content": "<s>b", "normalized": false, "rstrip": true}]})");
  EXPECT_THAT(tokenizer->encode("a  <s> a"), ElementsAre(0, 13, 10));
  EXPECT_THAT(tokenizer->encode("a <s>b  a"), ElementsAre(0, 3, 14, 0));
}

TEST(TokenizerTest, TakesThePrefixAndTheSuffixFromTheTemplate) {
  const auto tokenizer = patched(R"({"post_processor": {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}, {"SpecialToken": {"id": "c"}}],
      "special_tokens": {"<s>": {"ids": [13]}, "c": {"ids": [2]}}}})");
  EXPECT_THAT(tokenizer->prefix(), ElementsAre(13));
  EXPECT_THAT(tokenizer->suffix(), ElementsAre(2));
  EXPECT_THAT(tokenizer->encode("a"), ElementsAre(0));
  EXPECT_THAT(patched("{}")->prefix(), IsEmpty());
}

TEST(TokenizerTest, DecodesToRawBytesAndSkipsUnusedIds) {
  const std::vector<int64_t> ids = {13, 10, -1, 14, int64_t{1} << 32, 5, 6, 5};
  EXPECT_EQ(patched("{}")->decode(ids), "<s> aé\xC3");
}

TEST(TokenizerTest, AttachesTheFileUnchanged) {
  const testing::TemporaryFolder folder;
  testing::write_file(folder / "t.json", kFile);
  EXPECT_THAT(load_tokenizer(folder / "t.json")->attachments(),
              ElementsAre(Pair("tokenizer.json", kFile)));
  EXPECT_THAT(error_of([&] { load_tokenizer(folder / "absent"); }), HasSubstr("cannot open"));
}

TEST(TokenizerTest, LocatesInvalidUtf8) {
  for (const char* text : {"aé\xFF", "aé\xC3", "aé\xC0\x80", "aé\xED\xA0\x80", "aé\x80"}) {
    EXPECT_THAT(error_of([&] { patched("{}")->encode(text); }), HasSubstr("UTF-8 at byte 3"));
  }
}

TEST(TokenizerTest, EncodesVeryLongWordsOnSeveralThreads) {
  const auto tokenizer = patched("{}");
  const std::string text = std::string(400'000, 'a') + std::string(400'000, ' ');
  auto other = std::async(std::launch::async, [&] { return tokenizer->encode(text); });
  const std::vector<int64_t> ids = tokenizer->encode(text);
  EXPECT_EQ(ids.size(), 600'000);
  EXPECT_TRUE(ids == other.get());
}

TEST(TokenizerTest, IgnoresWhatTheLastCallTruncatedAndPadded) {
  const auto saved = patched(R"({"truncation": {"max_length": 1}, "padding": {"pad_id": 0}})");
  EXPECT_EQ(saved->encode("abcabc"), patched("{}")->encode("abcabc"));
}

TEST(TokenizerTest, RefusesSettingsByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": {"type": "WordLevel"}})", "WordLevel"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"continuing_subword_prefix": "##"}})", "continuing_subword_prefix"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}})", "NFKC"},
      {R"({"pre_tokenizer": {"type": "UnicodeScripts"}})", "UnicodeScripts"},
      {R"({"post_processor": {"type": "Custom"}})", "Custom"},
      {R"({"decoder": {"type": "CTC"}})", "CTC"},
      {R"({"added_tokens": [{"content": "x", "single_word": true}]})", "single_word"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(error_of([&] { patched(refused.first); }), HasSubstr(refused.second));
  }
  EXPECT_THAT(error_of([] { with_split("a", "Contiguous"); }), HasSubstr("Contiguous"));
  EXPECT_THAT(error_of([] { with_step(Json::parse(kFile)["pre_tokenizer"]); }),
              HasSubstr("after ByteLevel"));
}

TEST(TokenizerTest, RefusesPatternsThatTheTwoEnginesReadDifferently) {
  for (const char* regex : {R"(\h)", R"(\w)", "a{1,3}+", "a{,3}", "[a[b]]", "[a&&b]", "(?m:.)"}) {
    EXPECT_THAT(error_of([&] { with_split(regex); }), HasSubstr("is not supported")) << regex;
  }
  EXPECT_THAT(error_of([] { with_split("(a\n"); }), HasSubstr("cannot use the pattern"));
}

TEST(TokenizerTest, RefusesMalformedFiles) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": null})", "no model"},
      {R"({"model": {"vocab": []}})", "lacks its vocab"},
      {R"({"decoder": {"type": "Strip", "content": " ", "start": 2e89, "stop": 0}})",
       "start cannot be"},
      {R"({"model": {"type": "Unigram"}})", "tokens with their scores"},
      {R"({"model": {"type": "Unigram", "vocab": [["a"]]}})", "a token and its score"},
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1]], "unk_id": 1}})", "unk_id"},
      {R"({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "/////w=="}})", "damaged"},
      {R"({"model": {"vocab": {"a": -1}}})", "\"a\" has no valid id"},
      {R"({"model": {"vocab": {"a": 4294967296}}})", "\"a\" has no valid id"},
      {R"({"model": {"merges": ["a"]}})", "pair of tokens"},
      {R"({"model": {"merges": [["a", "b", "c"]]}})", "pair of tokens"},
      {R"({"model": {"merges": [[["a", "b"]]]}})", "pair of tokens"},
      {R"({"model": {"merges": ["c c"]}})", "\"cc\", which is not in its vocabulary"},
      {R"({"added_tokens": [{"id": 1}]})", "malformed: key 'content' not found"},
      {R"({"pre_tokenizer": {"add_prefix_space": "yes"}})", "malformed"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(error_of([&] { patched(refused.first); }), HasSubstr(refused.second));
  }
  const nlohmann::json steps(100, {{"type", "Digits"}, {"individual_digits", true}});
  const nlohmann::json many = {{"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", steps}}}};
  EXPECT_THAT(error_of([&] { patched(many.dump().c_str()); }), HasSubstr("more than 64"));
  EXPECT_THAT(error_of([] { parse_tokenizer("{\n"); }), HasSubstr("not valid JSON"));
  EXPECT_THAT(error_of([] { parse_tokenizer(std::string(9999, '[')); }), HasSubstr("too deeply"));
}

}  // namespace
}  // namespace torchsmash::hub
