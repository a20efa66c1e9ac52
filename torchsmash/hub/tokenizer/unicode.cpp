#include "torchsmash/hub/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace torchsmash::hub {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

// Characters from Unicode 10 to 17 that combine or compose. `tokenizers` does not know them, so it
// leaves them alone and moves nothing across them. Some ranges span inert characters as well.
constexpr Range kAfterUnicode9[] = {
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
    {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF},
    {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113FF},
    {0x1145E, 0x1145E}, {0x11800, 0x11AFF}, {0x11D00, 0x11FFF}, {0x16100, 0x1613F},
    {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1E030, 0x1E7FF}};

// Marks, punctuation and format characters from Unicode 9 to 17, in ranges that span no older one.
constexpr Range kAfterUnicode8[] = {
    {0x061D, 0x061D},   {0x07FD, 0x07FD},   {0x0890, 0x08E2},   {0x09FD, 0x09FE},
    {0x0A76, 0x0A76},   {0x0AFA, 0x0AFF},   {0x0B55, 0x0B55},   {0x0C04, 0x0C3C},
    {0x0C77, 0x0C77},   {0x0C84, 0x0C84},   {0x0D00, 0x0D00},   {0x0D3B, 0x0D3C},
    {0x0D81, 0x0D81},   {0x0EBA, 0x0EBA},   {0x0ECE, 0x0ECE},   {0x180F, 0x1886},
    {0x1ABF, 0x1AEB},   {0x1B4E, 0x1B4F},   {0x1B7D, 0x1B7F},   {0x1DF6, 0x1DFB},
    {0x2E43, 0x2E5D},   {0xA82C, 0xA82C},   {0xA8C5, 0xA8C5},   {0xA8FF, 0xA8FF},
    {0xA9BD, 0xA9BD},   {0x10D24, 0x10F89}, {0x11070, 0x11074}, {0x110C2, 0x110CD},
    {0x111CF, 0x111CF}, {0x1123E, 0x11241}, {0x1133B, 0x1133B}, {0x113BB, 0x1145E},
    {0x11660, 0x1166C}, {0x116B9, 0x116B9}, {0x1182F, 0x11FFF}, {0x12FF1, 0x1612F},
    {0x16D6D, 0x16F4F}, {0x16FE2, 0x16FE4}, {0x1CF00, 0x1CF46}, {0x1E000, 0x1E6F5},
    {0x1E944, 0x1E95F}};

bool is_among(std::span<const Range> ranges, char32_t c) {
  const auto range = std::ranges::lower_bound(ranges, c, {}, &Range::last);
  return range != ranges.end() && range->first <= c;
}

/// It is exact only for marks, punctuation and controls.
utf8proc_category_t category_in_unicode_8(char32_t c) {
  if (c == 0x166D || c == 0x111C9) return UTF8PROC_CATEGORY_PO;
  if (c == 0x1734 || c == 0x1171E) return UTF8PROC_CATEGORY_MN;
  return is_among(kAfterUnicode8, c) ? UTF8PROC_CATEGORY_CN
                                     : utf8proc_category(static_cast<int32_t>(c));
}

void append_decomposed(char32_t c, std::vector<int32_t>& out) {
  std::array<int32_t, 4> parts = {};  // No canonical decomposition is longer.
  const auto count = utf8proc_decompose_char(static_cast<int32_t>(c), parts.data(),
                                             std::ssize(parts), UTF8PROC_DECOMPOSE, nullptr);
  out.insert(out.end(), parts.begin(), parts.begin() + count);
}

/// utf8proc's own ordering takes quadratic time on a long run of marks.
void order_marks(std::vector<int32_t>& characters) {
  const auto rank = [](int32_t c) { return utf8proc_get_property(c)->combining_class; };
  const auto is_starter = [&](int32_t c) { return rank(c) == 0; };
  for (auto end = characters.begin(); end != characters.end();) {
    const auto begin = std::find_if_not(end, characters.end(), is_starter);
    end = std::find_if(begin, characters.end(), is_starter);
    std::ranges::stable_sort(begin, end, {}, rank);
  }
}

/// Normalizes to NFD, and lets `finish` change each run of the result that no mark crosses.
std::string decomposed(std::string_view text, void (*finish)(std::vector<int32_t>& run)) {
  std::string out;
  out.reserve(text.size());
  std::vector<int32_t> run;
  const auto flush = [&] {
    order_marks(run);
    finish(run);
    for (const int32_t c : run) append_character(c, out);
    run.clear();
  };
  while (!text.empty()) {
    const char32_t c = pop_character(text);
    const bool is_unknown = is_among(kAfterUnicode9, c);
    // ASCII never joins what comes before it, and flushing there keeps the buffer small.
    if (is_unknown || c < 0x80) flush();
    is_unknown ? append_character(c, out) : append_decomposed(c, run);
  }
  flush();
  return out;
}

}  // namespace

char32_t pop_character(std::string_view& text) {
  int32_t code_point = 0;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  text.remove_prefix(utf8proc_iterate(bytes, std::ssize(text), &code_point));
  return code_point;
}

std::string_view pop_character_text(std::string_view& text) {
  const std::string_view whole = text;
  pop_character(text);
  return whole.substr(0, whole.size() - text.size());
}

std::string_view pop_grapheme(std::string_view& text) {
  const std::string_view whole = text;
  int32_t state = 0;
  auto last = static_cast<int32_t>(pop_character(text));
  for (std::string_view rest = text; !rest.empty(); text = rest) {
    const auto next = static_cast<int32_t>(pop_character(rest));
    if (utf8proc_grapheme_break_stateful(std::exchange(last, next), next, &state)) break;
  }
  return whole.substr(0, whole.size() - text.size());
}

void append_character(char32_t c, std::string& out) {
  std::array<uint8_t, 4> bytes = {};
  out.append(bytes.begin(),
             bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(c), bytes.data()));
}

bool is_space(char32_t c) {
  if ((c >= '\t' && c <= '\r') || c == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(c));
  return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

bool is_control(char32_t c) {
  const utf8proc_category_t category = category_in_unicode_8(c);
  return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_CO;
}

bool is_punctuation(char32_t c) {
  const utf8proc_category_t category = category_in_unicode_8(c);
  return category >= UTF8PROC_CATEGORY_PC &&
         category <= (c < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO);
}

size_t leading_space(std::string_view text) {
  size_t length = 0;
  for (std::string_view rest = text; !rest.empty() && is_space(pop_character(rest));) {
    length = text.size() - rest.size();
  }
  return length;
}

size_t trailing_space(std::string_view text) {
  size_t end = text.size();
  while (end > 0) {
    size_t start = end - 1;
    while ((text[start] & 0xC0) == 0x80) --start;
    std::string_view last = text.substr(start);
    if (!is_space(pop_character(last))) break;
    end = start;
  }
  return text.size() - end;
}

std::string to_nfc(std::string_view text) {
  return decomposed(text, [](std::vector<int32_t>& run) {
    constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    run.resize(utf8proc_normalize_utf32(run.data(), std::ssize(run), kCompose));
  });
}

std::string without_accents(std::string_view text) {
  return decomposed(text, [](std::vector<int32_t>& run) {
    std::erase_if(run, [](int32_t c) { return category_in_unicode_8(c) == UTF8PROC_CATEGORY_MN; });
  });
}

std::string to_lowercase(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const char32_t c = pop_character(text);
    append_character(utf8proc_tolower(static_cast<int32_t>(c)), out);
    if (c == U'İ') append_character(0x307, out);  // It alone becomes two characters.
  }
  return out;
}

}  // namespace torchsmash::hub
