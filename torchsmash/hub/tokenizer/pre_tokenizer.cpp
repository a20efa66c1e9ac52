#include "torchsmash/hub/tokenizer/pre_tokenizer.h"

#include <string>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {
namespace {

/// GPT-2's pattern, which the `ByteLevel` step implies.
constexpr std::string_view kWordPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

}  // namespace

PreTokenizer::PreTokenizer(const nlohmann::json& settings) {
  bool byte_level = false;
  for (const nlohmann::json& step : steps_of(settings, "pretokenizers")) {
    const std::string type = step.at("type");
    if (byte_level) {
      fail("tokenizer.json: the pre-tokenizer {:?} is not supported after ByteLevel", type);
    }
    if (type == "ByteLevel") {
      byte_level = true;
      adds_prefix_space_ = step.at("add_prefix_space");
      if (step.value("use_regex", true)) word_pattern_ = Pattern::regex(kWordPattern);
    } else if (type == "Digits") {
      const bool individual = step.at("individual_digits");
      splits_.push_back({.pattern = Pattern::regex(individual ? R"(\p{N})" : R"(\p{N}+)")});
    } else if (type == "Split") {
      splits_.push_back(read_split(step));
    } else {
      fail("tokenizer.json: the pre-tokenizer {:?} is not supported", type);
    }
  }
  if (!byte_level) {
    fail("tokenizer.json has no ByteLevel pre-tokenizer; only byte-level BPE is supported");
  }
}

PreTokenizer::Split PreTokenizer::read_split(const nlohmann::json& step) {
  const std::string behavior = step.at("behavior");
  if (behavior != "Isolated" && behavior != "Removed") {
    fail("tokenizer.json: the Split behavior {:?} is not supported", behavior);
  }
  const bool removes = behavior == "Removed";
  const bool inverted = step.value("invert", false);
  const nlohmann::json& pattern = step.at("pattern");
  return {.pattern = pattern.contains("Regex")
                         ? Pattern::regex(pattern.at("Regex").get<std::string>())
                         : Pattern::literal(pattern.at("String").get<std::string>()),
          .keeps_matches = !removes || inverted,
          .keeps_gaps = !removes || !inverted};
}

void PreTokenizer::for_each_word(std::string_view text, const Visitor& visit) const {
  if (!text.empty()) apply_from(0, text, visit);
}

void PreTokenizer::apply_from(size_t step, std::string_view text, const Visitor& visit) const {
  if (step == splits_.size()) return apply_byte_level(text, visit);
  const Split& split = splits_[step];
  split.pattern.split(text, [&](std::string_view piece, bool is_match) {
    if (is_match ? split.keeps_matches : split.keeps_gaps) apply_from(step + 1, piece, visit);
  });
}

void PreTokenizer::apply_byte_level(std::string_view text, const Visitor& visit) const {
  // Every piece that earlier steps made gets the space, not only the first.
  std::string spaced;
  if (adds_prefix_space_ && !text.starts_with(' ')) text = spaced.append(" ").append(text);
  if (word_pattern_) {
    word_pattern_->split(text, [&](std::string_view word, bool /*is_match*/) { visit(word); });
  } else {
    visit(text);
  }
}

}  // namespace torchsmash::hub
