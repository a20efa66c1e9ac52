#include "torchsmash/hub/tokenizer/pre_tokenizer.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/byte_level.h"
#include "torchsmash/hub/tokenizer/pattern.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {
namespace {

using WordVisitor = PreTokenizer::Visitor;

/// GPT-2's pattern, which the `ByteLevel` step implies.
constexpr std::string_view kWordPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Cuts a text at the matches of a pattern.
struct Splitter {
  /// What becomes of a match. It merges only with a neighbour that is no match.
  enum class Delimiter { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext };

  void operator()(std::string_view text, bool /*is_first*/, const WordVisitor& visit) const {
    std::string_view held;
    pattern.split(text, [&](std::string_view piece, bool is_match) {
      const bool is_delimiter = is_match != is_inverted;
      if (delimiter == Delimiter::kRemoved && is_delimiter) return;
      const bool waits =
          delimiter == (is_delimiter ? Delimiter::kMergedWithNext : Delimiter::kMergedWithPrevious);
      if (waits) {
        if (!held.empty()) visit(held);
        held = piece;
      } else {
        const size_t before = std::exchange(held, {}).size();
        visit({piece.data() - before, before + piece.size()});
      }
    });
    if (!held.empty()) visit(held);
  }

  Pattern pattern;
  Delimiter delimiter = Delimiter::kIsolated;
  bool is_inverted = false;
};

Splitter splitter_of(const nlohmann::json& step) {
  constexpr std::array kNames = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext"};
  const std::string behavior = step.at("behavior");
  const auto* const found = std::ranges::find(kNames, behavior);
  if (found == kNames.end())
    fail("tokenizer.json: the Split behavior {:?} is not supported", behavior);
  return {Pattern::from_json(step.at("pattern")),
          static_cast<Splitter::Delimiter>(found - kNames.begin()), step.value("invert", false)};
}

void isolate_punctuation(std::string_view text, bool /*is_first*/, const WordVisitor& visit) {
  for (std::string_view rest = text; !rest.empty();) {
    const size_t before = text.size() - rest.size();
    if (!is_punctuation(pop_character(rest))) continue;
    if (before > 0) visit(text.substr(0, before));
    visit(text.substr(before, text.size() - rest.size() - before));
    text = rest;
  }
  if (!text.empty()) visit(text);
}

}  // namespace

Metaspace::Metaspace(const nlohmann::json& step)
    : mark(step.at("replacement")),
      scheme(
          step.value("prepend_scheme", step.value("add_prefix_space", true) ? "always" : "never")) {
  std::string_view rest = mark;
  if (rest.empty() || pop_character_text(rest) != mark)
    fail("tokenizer.json: Metaspace's replacement must be one character");
  if (scheme != "always" && scheme != "first" && scheme != "never")
    fail("tokenizer.json: the prepend_scheme {:?} is not supported", scheme);
}

PreTokenizer::PreTokenizer(const nlohmann::json& settings) {
  for (const nlohmann::json& step : steps_of(settings, "pretokenizers")) add_step(step);
}

void PreTokenizer::add_step(const nlohmann::json& step) {
  const std::string type = step.at("type");
  if (is_byte_level_)
    fail("tokenizer.json: the pre-tokenizer {:?} is not supported after ByteLevel", type);
  if (type == "ByteLevel") {
    is_byte_level_ = true;
    // Every piece that earlier steps made gets the space, not only the first.
    if (step.at("add_prefix_space").get<bool>()) {
      steps_.emplace_back([](std::string_view text, bool, const Visitor& visit) {
        visit((text.starts_with(' ') ? "" : " ") + std::string(text));
      });
    }
    if (step.value("use_regex", true)) steps_.emplace_back(Splitter{Pattern::regex(kWordPattern)});
    steps_.emplace_back(
        [](std::string_view text, bool, const Visitor& visit) { visit(spell(text)); });
  } else if (type == "Metaspace") {
    const Metaspace spaces(step);
    steps_.emplace_back([spaces](std::string_view text, bool is_first, const Visitor& visit) {
      const std::string marked = replaced(text, " ", spaces.mark);
      const bool prepends = spaces.scheme == "always" || (spaces.scheme == "first" && is_first);
      visit(prepends && !marked.starts_with(spaces.mark) ? spaces.mark + marked : marked);
    });
    if (step.value("split", true))
      steps_.emplace_back(
          Splitter{Pattern::literal(spaces.mark), Splitter::Delimiter::kMergedWithNext});
  } else if (type == "WhitespaceSplit" || type == "BertPreTokenizer") {
    steps_.emplace_back(Splitter{Pattern::regex(R"(\s+)"), Splitter::Delimiter::kRemoved});
    if (type == "BertPreTokenizer") steps_.emplace_back(isolate_punctuation);
  } else if (type == "Digits") {
    const bool individual = step.at("individual_digits");
    steps_.emplace_back(Splitter{Pattern::regex(individual ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "Split") {
    steps_.emplace_back(splitter_of(step));
  } else {
    fail("tokenizer.json: the pre-tokenizer {:?} is not supported", type);
  }
}

void PreTokenizer::for_each_word(std::string_view text, bool is_first, const Visitor& visit) const {
  if (!text.empty()) apply_from(0, text, is_first, visit);
}

void PreTokenizer::apply_from(size_t step, std::string_view text, bool is_first,
                              const Visitor& visit) const {
  if (step == steps_.size()) return visit(text);
  steps_[step](text, is_first, [&](std::string_view piece) {
    apply_from(step + 1, piece, is_first && piece.data() == text.data(), visit);
  });
}

}  // namespace torchsmash::hub
