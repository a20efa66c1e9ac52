#include "torchsmash/hub/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <new>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {
namespace {

constexpr size_t kNone = std::string_view::npos;

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text = {};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

/// Rewrites an Oniguruma pattern for PCRE2, and admits only what both then read alike.
class Translator {
 public:
  explicit Translator(std::string_view source) : source_(source), rest_(source) {}

  std::string translate() {
    while (!rest_.empty()) {
      if (rest_.front() == '\\' && rest_.size() > 1) {
        escape();
      } else if (in_class_) {
        class_member();
      } else {
        element();
      }
    }
    return out_;
  }

 private:
  void escape() {
    const char letter = rest_[1];
    const size_t close = rest_.substr(2).starts_with('{') ? rest_.find('}') : kNone;
    const bool braced = close != kNone;
    if (letter == 's' || letter == 'S') {
      // PCRE2's own \s also takes U+180E, which Unicode no longer counts as white space.
      replace(2, letter == 's' ? R"(\p{White_Space})" : R"(\P{White_Space})");
    } else if ((letter == 'p' || letter == 'P') && braced) {
      // Longer names than those of categories are scripts, to which PCRE2 adds shared characters.
      const std::string_view name = rest_.substr(3, close - 3);
      replace(close + 1, fmt::format("\\{}{{{}{}}}", letter, name.size() > 2 ? "sc:" : "", name));
    } else if (letter == 'x' && braced) {
      copy(close + 1);
    } else if (std::string_view("dDfnrt").find(letter) != kNone || !is_alphanumeric(letter)) {
      copy(2);
    } else {
      refuse(2);
    }
  }

  void class_member() {
    // Oniguruma nests and intersects classes.
    if (rest_.starts_with('[')) refuse(1);
    if (rest_.starts_with("&&")) refuse(2);
    in_class_ = rest_.front() != ']';
    copy(1);
  }

  void element() {
    constexpr std::string_view kGroups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    const auto opens = [&](std::string_view group) { return rest_.starts_with(group); };
    if (opens("(*") || (opens("(?") && std::ranges::none_of(kGroups, opens))) refuse(3);
    if (opens("{,")) refuse(2);
    // Oniguruma repeats a counted repeat, where PCRE2 makes it possessive.
    if (opens("}+")) refuse(2);
    in_class_ = rest_.front() == '[';
    copy(1);
  }

  static bool is_alphanumeric(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
  }

  void copy(size_t length) { replace(length, rest_.substr(0, length)); }

  void replace(size_t length, std::string_view text) {
    out_ += text;
    rest_.remove_prefix(length);
  }

  [[noreturn]] void refuse(size_t length) const {
    fail("tokenizer.json: {:?} in the pattern {:?} is not supported", rest_.substr(0, length),
         source_);
  }

  std::string_view source_;
  std::string_view rest_;
  std::string out_;
  bool in_class_ = false;
};

}  // namespace

Pattern::Pattern(std::string_view source, const std::string& pcre2_source, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pcre2_source.data()), pcre2_source.size(),
                            PCRE2_UTF | options, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("tokenizer.json: cannot use the pattern {:?}: {}", source, error_text(error));
  // Where the system forbids generated code, PCRE2's interpreter finds the same matches.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Pattern Pattern::regex(std::string_view source) {
  // In Oniguruma, ^ and $ always match at line breaks.
  return {source, Translator(source).translate(), PCRE2_UCP | PCRE2_MULTILINE};
}

Pattern Pattern::literal(std::string_view text) { return {text, std::string(text), PCRE2_LITERAL}; }

Pattern Pattern::from_json(const nlohmann::json& pattern) {
  return pattern.contains("Regex") ? regex(pattern.at("Regex").get<std::string>())
                                   : literal(pattern.at("String").get<std::string>());
}

void Pattern::split(std::string_view text, const Visitor& visit) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  size_t visited = 0;
  for (size_t from = 0; from < text.size();) {
    // PCRE2 would otherwise validate the rest of the text at every match, in quadratic time.
    const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                   text.size(), from, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) fail("the tokenizer's pattern fails on this text: {}", error_text(result));
    const size_t begin = bounds[0];
    const size_t end = bounds[1];
    if (begin > visited) visit(text.substr(visited, begin - visited), false);
    if (end > begin) visit(text.substr(begin, end - begin), true);
    visited = end;
    std::string_view rest = text.substr(end);
    if (end == begin && !rest.empty()) pop_character(rest);
    from = text.size() - rest.size();
  }
  if (visited < text.size()) visit(text.substr(visited), false);
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != kNone; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

}  // namespace torchsmash::hub
