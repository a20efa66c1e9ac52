#include "torchsmash/hub/tokenizer/normalizer.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/character_map.h"
#include "torchsmash/hub/tokenizer/pattern.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {
namespace {

/// The blocks of CJK ideographs around which BERT puts spaces.
bool is_ideograph(char32_t c) {
  constexpr std::pair<char32_t, char32_t> kBlocks[] = {
      {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
      {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  return std::ranges::any_of(kBlocks,
                             [c](auto block) { return c >= block.first && c <= block.second; });
}

class BertNormalizer {
 public:
  explicit BertNormalizer(const nlohmann::json& step)
      : cleans_(step.at("clean_text")),
        separates_ideographs_(step.at("handle_chinese_chars")),
        lowercases_(step.at("lowercase")),
        strips_accents_(member(step, "strip_accents").is_null()
                            ? lowercases_
                            : step.at("strip_accents").get<bool>()) {}

  std::string operator()(std::string_view text) const {
    std::string result;
    while (!text.empty()) {
      const char32_t c = pop_character(text);
      const bool is_kept_control = c == '\t' || c == '\n' || c == '\r';
      if (cleans_ && !is_kept_control && (is_control(c) || c == 0xFFFD)) continue;
      const bool is_separate = separates_ideographs_ && is_ideograph(c);
      if (is_separate) result += ' ';
      append_character(cleans_ && is_space(c) ? ' ' : c, result);
      if (is_separate) result += ' ';
    }
    if (strips_accents_) result = without_accents(result);
    return lowercases_ ? to_lowercase(result) : result;
  }

 private:
  bool cleans_;
  bool separates_ideographs_;
  bool lowercases_;
  bool strips_accents_;
};

std::function<std::string(std::string_view)> normalizer_step(const nlohmann::json& step) {
  const std::string type = step.at("type");
  if (type == "NFC") return to_nfc;
  if (type == "Lowercase") return to_lowercase;
  if (type == "BertNormalizer") return BertNormalizer(step);
  if (type == "Precompiled")
    return CharacterMap(step.at("precompiled_charsmap").get<std::string>());
  if (type == "Prepend") {
    return [start = step.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? "" : start + std::string(text);
    };
  }
  if (type == "Replace") {
    return [pattern = Pattern::from_json(step.at("pattern")),
            content = step.at("content").get<std::string>()](std::string_view text) {
      std::string result;
      pattern.split(text, [&](std::string_view piece, bool is_match) {
        result += is_match ? content : piece;
      });
      return result;
    };
  }
  if (type != "Strip") fail("tokenizer.json: the normalizer {:?} is not supported", type);
  return [left = step.at("strip_left").get<bool>(),
          right = step.at("strip_right").get<bool>()](std::string_view text) {
    if (left) text.remove_prefix(leading_space(text));
    if (right) text.remove_suffix(trailing_space(text));
    return std::string(text);
  };
}

}  // namespace

Normalizer::Normalizer(const nlohmann::json& settings) {
  for (const nlohmann::json& step : steps_of(settings, "normalizers"))
    steps_.push_back(normalizer_step(step));
}

std::string Normalizer::apply(std::string_view text) const {
  constexpr size_t kMaxGrowth = 64;  // Steps that multiply each other's output would fill memory.
  std::string result(text);
  for (const auto& step : steps_) {
    result = step(result);
    if (result.size() > kMaxGrowth * (text.size() + 1))
      fail("the tokenizer's normalizer makes this text over {} times as long", kMaxGrowth);
  }
  return result;
}

}  // namespace torchsmash::hub
